-- The short way, as in memory: requests that pass a token bucket at once, where the key has the
-- limit's own numbers and no waiter. It needs no table for the key, and none of the other algorithms.
-- The arithmetic is that of bucket.lua.

-- Writing in place is cheaper for Redis than setting a key anew. So a key is kept for twice
-- the time it needs to recover, or LINGER more at most, and most takes leave the expiry as it is.
local LINGER = 10000000

-- Takes `times` requests at each key from `first` to `last`. Returns the first that it has left alone.
local function take_plainly(limit, cost, times, first, last)
  local now, count, period, size = server_now, limit.count, limit.period, limit.size
  local own_numbers = pack('<dddddd', 0, 0, 0, count, period, size)
  local head = pack('<c3d', MAGIC, now) .. own_numbers
  local remaining, index = {}, first
  cost = cost * times
  while index <= last and not keys[index] do
    local value, kept_until, a, b = values[index], 0, now, 0
    if value then
      if #value ~= HEAD_BYTES then break end
      local magic, written, numbers
      magic, written, numbers, kept_until, a, b = unpack_bytes('<c3dc48ddd', value)
      if not (magic == MAGIC and numbers == own_numbers and written > 0 and written <= now
        and a >= 0 and a <= now and b >= 0 and b < 1e30) then break end
      if (now - a) * count >= b * period - 0.001 then
        a, b = now, 0
      elseif now - a >= period then
        local periods = (now - a - (now - a) % period) / period
        a, b = a + periods * period, b - periods * count
      end
    end
    b = b + cost
    if (b - size) * period / count > now - a then break end
    local recovers_at = a + b * period / count
    if recovers_at < kept_until then
      value = pack('<c59ddd', head, kept_until, a, b)
      call('SETRANGE', KEYS[index], '0', value)
    else
      local life = recovers_at - now
      life = life + (life < LINGER and life or LINGER)
      value = pack('<c59ddd', head, now + life, a, b)
      keep(index, value, life)
    end
    values[index], remaining[index - first + 1] = value, size - b + (now - a) * count / period
    index = index + 1
  end
  if index > first then
    local format = '<BHHd' .. string.rep('d', index - first)
    replies[#replies + 1] = pack(format, ALL_PASSED, times, index - first, now, unpack(remaining))
  end
  return index
end

