-- What every part of the general script shares.
local substring, floor, ceil, min, max = string.sub, math.floor, math.ceil, math.min, math.max

local TAKE, PEEK, GIVE_BACK, SETTLE, RESET, BLOCK, RENEW_HOLDS, REPORT_SLOTS, CHARGE = 1, 2, 3, 4, 5, 6, 7, 8, 9
local UNBLOCK, RAISE = 10, 11
local RULE_ANCHOR, NAMED_PLAN_ANCHOR, REQUEST_ANCHOR = 1, 2, 3
local TRAILER_MAGIC, TRAILER, TRAILER_BYTES = 'ex1', '<c3dddd', 35
local ABANDONED_MAGIC, ABANDONED, ABANDONED_BYTES, LIST_HEAD, LIST_HEAD_BYTES = 'ab1', '<dddddd', 48, '<c3d', 11

-- Each algorithm is a table of functions over a `key`, and mirrors its twin in src/algorithm.
--
-- A key has the numbers it is counted under (`count`, `period`, `size`), two numbers `a` and `b`
-- and a `list` of bytes whose meaning is the algorithm's, and `now`, the time on its own clock.
-- Few keys have a `block`, `holds`, `abandoned` turns, a `calendar` or `anchor_source`, and those are
-- nil otherwise.
local ALGORITHMS = { false, false, false, false }

-- What fair.lua and holds.lua offer, if a batch needs them.
local fairness, holds

-- Above every number we write. NaN fails both comparisons.
local function is_sane(number)
  return number >= 0 and number < 1e30
end

local function time_blocked(key)
  return key.block and key.block.ends > key.now and key.block.ends - key.now or 0
end

-- Moves the key up a rule's `block_for`, and blocks it for `time`, or else for the time that is next there.
local function add_strike(key, schedule, time)
  local strikes = min(#schedule, 1 + (key.block and key.block.strikes or 0))
  local remembered_for = #schedule > 1 and schedule.memory or 0
  key.block = { ends = key.now + (time or schedule[strikes]), strikes = strikes, remembered_for = remembered_for }
  key.changed = true
end

