-- What every part of the script shares. script.rs puts the parts together, and wire.rs writes ARGV
-- and reads the replies.
local call, pack, unpack_bytes, substring = redis.call, struct.pack, struct.unpack, string.sub
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max

local BUCKET, WARM_UP, WINDOW, SLOTS = 1, 2, 3, 4
local TAKE, PEEK, GIVE_BACK, SETTLE, RESET, RENEW, BLOCK = 1, 2, 3, 4, 5, 6, 7
local RULE_ANCHOR, NAMED_PLAN_ANCHOR, REQUEST_ANCHOR = 1, 2, 3
local PASSED, QUEUED, ALLOWED, REFUSED, STRUCK = 1, 2, 3, 4, 5

-- Format 1 of a stored value: see docs/redis-format.md.
local MAGIC, HEAD, HEAD_BYTES = 'sl1', '<c3dddddddddd', 83
local TRAILER_MAGIC, TRAILER, TRAILER_BYTES = 'ex1', '<c3dddd', 35
local CENTURY = 3.2e15

-- Each algorithm is a table of functions over a `key`, and mirrors its twin in src/algorithm.
--
-- A key has the numbers it is counted under (`count`, `period`, `size`), two numbers `a` and `b`
-- and a `list` of bytes whose meaning is the algorithm's, and `now`, the time on its own clock.
-- Few keys have a `block`, `holds`, a `calendar` or `anchor_source`, and those are nil otherwise.
local ALGORITHMS = { false, false, false, false }

-- What MGET has read for each of KEYS, and what fair.lua and holds.lua offer if a batch needs them.
local values, fairness, holds = {}, nil, nil

-- Above every number we write. NaN fails both comparisons.
local function is_sane(number)
  return number >= 0 and number < 1e30
end


local function time_blocked(key)
  return key.block and key.block.ends > key.now and key.block.ends - key.now or 0
end
