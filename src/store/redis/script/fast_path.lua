-- Decides the common outcome over locals, with no table or function for a key: a pass or a plain refusal
-- by buckets and fixed windows whose keys have no waiter, trailer or other numbers. At the first call that
-- is anything else it stops, and the general script goes on from there. Its arithmetic is that of
-- bucket.lua and window.lua, and a test compares the two ways.
--
-- The reply to a pass is the key's new value, from which reply.rs works out the level.
values = call('MGET', unpack(KEYS))
do
  local NOTHING, PASSES, FROM_FIRST_REQUEST = 0, 1, -1
  -- The 48 bytes are the fields from `skew` to `size`. A command brings them as they must be.
  local BUCKET_VALUE, WINDOW_VALUE = '<c3dc48ddd', '<c3dc48ddddd'
  -- Where in a command its number of extras and its `max_wait` are.
  local EXTRAS, MAX_WAIT = 86, 95
  local now, position, replies_before_call = server_now, 1, 0
  -- The value and the life that each item of an unfinished call has replaced.
  local replaced
  -- A call that does not pass is undone and run again as a peek, which finds whether it is refused.
  local is_peek, is_refused = false, false
  local current, ends_call, algorithm, pays_later, may_decide, count, period, size, cost, numbers, window_ends
  -- Calls with several rules take turns at their commands, so a batch of many keeps those it has read.
  local commands = #command_bytes > COMMAND_BYTES and #items / ITEM_BYTES > 3 * #command_bytes / COMMAND_BYTES and {}

  while position < #items do
    local index, offset, times = unpack_bytes(ITEM, items, position)
    if offset ~= current then
      local fields = commands and commands[offset]
      if fields then
        ends_call, algorithm, pays_later, may_decide, count, period, size, cost, numbers =
          fields[1], fields[2], fields[3], fields[4], fields[5], fields[6], fields[7], fields[8], fields[9]
      else
        ends_call, algorithm, pays_later, may_decide, count, period, size, cost, numbers =
          unpack_bytes('<BBBBddddc48', command_bytes, offset)
        if commands then
          commands[offset] = { ends_call, algorithm, pays_later, may_decide, count, period, size, cost, numbers }
        end
      end
      current = offset
      if size < FROM_FIRST_REQUEST then
        local phase, edges = 0, 0
        if string.byte(command_bytes, offset + EXTRAS) > 0 then
          phase, edges = unpack_bytes('<dd', command_bytes, offset + COMMAND_BYTES + 16)
        end
        window_ends = now - (now - phase) % period + period
        if edges > 0 then
          local begins
          begins, window_ends = unpack_bytes('<dd', command_bytes, offset + COMMAND_BYTES + 40)
          if now < begins or now >= window_ends then may_decide = NOTHING end
        end
      end
    end

    local value, is_plain, kept_until, a, b, ends, used = values[index], may_decide ~= NOTHING, 0, 0, 0, 0, 0
    if is_plain and value then
      local magic, written, its_numbers
      if algorithm == BUCKET and #value == HEAD_BYTES then
        magic, written, its_numbers, kept_until, a, b = unpack_bytes(BUCKET_VALUE, value)
        is_plain = a >= 0 and a < 1e30 and b >= 0 and b < 1e30
      elseif algorithm == WINDOW and #value == HEAD_BYTES + 16 then
        magic, written, its_numbers, kept_until, a, b, ends, used = unpack_bytes(WINDOW_VALUE, value)
        is_plain = b == 1 and used == a and used > 0 and used < 1e30 and ends >= 0 and ends < 1e30
      end
      is_plain = is_plain and its_numbers == numbers and magic == MAGIC and written > 0 and written <= now
    end

    local wait, fits, needed_until = 0, false, 0
    if is_plain and algorithm == BUCKET then
      if (now - a) * count >= b * period - 0.001 then
        a, b = now, 0
      elseif now - a >= period then
        local periods = math.floor((now - a) / period)
        a, b = a + periods * period, b - periods * count
      end
      local missing = b + (pays_later == 1 and 0 or cost < size and cost or size) - size
      wait = (missing > 0 and a + math.ceil(missing * period / count) or a) - now
      fits = wait <= 0 and (times == 1 or math.floor(size - b + (now - a) * count / period) + pays_later >= cost * times)
      needed_until = a + (b + cost * times) * period / count
    elseif is_plain then
      if ends <= now then
        ends, used = size == FROM_FIRST_REQUEST and now + period or window_ends, 0
      elseif size < FROM_FIRST_REQUEST and ends ~= window_ends then
        is_plain = false
      end
      if used > (cost < count and count - cost or 0) then wait = ends - now end
      fits, needed_until = used + cost * times <= count, ends
    end

    local reply
    if is_plain and is_peek then
      local max_wait = unpack_bytes('<d', command_bytes, offset + MAX_WAIT)
      local remaining, grows_in, whole_in = math.max(0, count - used), 0, 0
      if algorithm == BUCKET then
        local left = math.floor(math.min(size, size - b + (now - a) * count / period))
        remaining, used, whole_in = left < 0 and 0 or left + pays_later, size - left, a + b * period / count - now
      elseif used > 0 then
        grows_in, whole_in = ends - now, ends - now
      end
      is_refused = is_refused or wait > 0
      if (wait <= 0 or wait > max_wait and may_decide ~= PASSES) and (is_refused or ends_call == 0) then
        reply = pack(RECORD, wait > 0 and REFUSED or ALLOWED, times, math.max(0, wait), 0, 0, 0, remaining, used, grows_in, whole_in)
      end
    elseif is_plain and fits and needed_until > now then
      local life = lives[index]
      if ends_call == 0 then
        local slot = 2 * (reply_count - replies_before_call)
        replaced = replaced or { false, false, false, false }
        replaced[slot + 1], replaced[slot + 2] = value, life
      end
      if not (needed_until <= kept_until) then
        life = needed_until - now
        life = life < LINGER and 2 * life or life < CENTURY and life + LINGER or CENTURY
        kept_until, life = now + life, life / 1000000 + SPARE_SECONDS
        life = life - life % 1
      end
      if algorithm == BUCKET then
        reply = pack(BUCKET_VALUE, MAGIC, now, numbers, kept_until, a, b + cost * times)
      else
        used = used + cost * times
        reply = pack(WINDOW_VALUE, MAGIC, now, numbers, kept_until, used, 1, ends, used)
      end
      values[index], lives[index] = reply, life or 0
    end

    if reply then
      position, reply_count = position + ITEM_BYTES, reply_count + 1
      replies[reply_count] = reply
      if ends_call == 1 then next_item, replies_before_call, is_peek, is_refused = position, reply_count, false, false end
    elseif is_peek then
      reply_count = replies_before_call
      break
    else
      while position > next_item do
        position, reply_count = position - ITEM_BYTES, reply_count - 1
        local slot = 2 * (reply_count - replies_before_call)
        index = unpack_bytes(ITEM, items, position)
        values[index], lives[index] = replaced[slot + 1], replaced[slot + 2]
      end
      if not is_plain then break end
      is_peek = true
    end
  end
end

