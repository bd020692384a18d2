-- What every part of the script shares. src/store/redis/wire.rs puts the parts together, writes
-- ARGV and reads the replies.
local call, pack, unpack_bytes = redis.call, struct.pack, struct.unpack

local TAKE, PEEK, GIVE_BACK, SETTLE, RESET, RENEW = 1, 2, 3, 4, 5, 6
local PASSED, HELD, ALLOWED, REFUSED, ALL_PASSED = 1, 2, 3, 4, 5
local BUCKET = 1

-- Format 1 of a stored value: see docs/redis-format.md.
local MAGIC, HEAD_BYTES = 'sl1', 83
local CENTURY = 3.2e15

-- MGET reads a key of another type as absent, where GET would fail the whole batch.
local values = call('MGET', unpack(KEYS))
-- Those that have been decoded, and are written when the batch ends.
local keys = {}
local replies = {}

-- In whole seconds, since turning a number into text costs as much as deciding on a request.
local lifetimes = {}

-- Keeps the value for `life` microseconds, and up to a second more.
local function keep(index, value, life)
  local seconds = (life < CENTURY and life or CENTURY) / 1000000 + SPARE_SECONDS
  seconds = seconds - seconds % 1
  local text = lifetimes[seconds]
  if not text then
    text = string.format('%d', seconds)
    lifetimes[seconds] = text
  end
  call('SETEX', KEYS[index], text, value)
end

