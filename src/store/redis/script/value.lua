-- From a stored value to a key, and back.
local ALGORITHMS = { bucket, warm_up, window, slots }
local HEAD = '<c3dddddddddd'

local function empty_key(limit)
  return {
    algorithm = ALGORITHMS[limit.algorithm], now = server_now, as_of = server_now, skew = 0, last_turn = 0, last_cost = 0,
    count = limit.count, period = limit.period, size = limit.size, a = 0, b = 0, list = '',
    changed = false, queued = 0,
  }
end

-- Returns nothing for a value that is not ours.
local function decode(value, algorithm)
  if #value < HEAD_BYTES then return end
  local magic, written, skew, last_turn, last_cost, count, period, size, _, a, b = unpack_bytes(HEAD, value)
  local list_bytes = algorithm.entry_bytes > 0 and b * algorithm.entry_bytes or 0
  local is_ours = magic == MAGIC and written > 0 and written < CENTURY * 2 and skew >= 0 and skew < CENTURY
    and last_turn >= 0 and last_turn < 1e30 and last_cost >= 0 and last_cost < 1e30
    and count > 0 and count < 1e30 and period > 0 and period < CENTURY
    and size >= MONTH and size < 1e30 and a >= 0 and a < 1e30 and b >= 0 and b < 1e30
    and list_bytes <= #value - HEAD_BYTES and (list_bytes == 0 or b % 1 == 0)
  if not is_ours then return end
  -- If the server's clock has stepped back, the key's own runs on from where it stood.
  local step_back = written > server_now and written - server_now or 0
  local key = {
    algorithm = algorithm, now = server_now + skew + step_back, as_of = written + skew, skew = skew + step_back,
    last_turn = last_turn, last_cost = last_cost, count = count, period = period, size = size, a = a, b = b,
    list = list_bytes > 0 and substring(value, HEAD_BYTES + 1, HEAD_BYTES + list_bytes) or '',
    changed = step_back > 0, queued = 0,
  }
  if not algorithm.is_sound or algorithm.is_sound(key) then return key end
end

-- Moves a key to other numbers: as of when they came in force if it was written before, else now.
local function convert(key, limit)
  local since = key.now - limit.age
  key.algorithm.convert(key, since > key.as_of and since or key.now, limit)
  key.count, key.period, key.size, key.changed = limit.count, limit.period, limit.size, true
end

local function copy(key, is_open)
  if is_open then key.algorithm.close(key) end
  local twin = {}
  for field, value in pairs(key) do twin[field] = value end
  twin.leases = nil
  return twin
end

local function store(index, key)
  local recovers_at = key.algorithm.close(key)
  local life = (recovers_at > key.last_turn and recovers_at or key.last_turn) - key.now
  if life <= 0 then return call('DEL', KEYS[index]) end
  -- A turn that has come is left out, so that the key can take the short way again.
  if key.last_turn <= key.now then key.last_turn, key.last_cost = 0, 0 end
  local head = pack(HEAD, MAGIC, server_now, key.skew, key.last_turn, key.last_cost,
    key.count, key.period, key.size, 0, key.a, key.b)
  keep(index, head .. key.list, life)
end

