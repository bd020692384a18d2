-- Decides the common outcome over locals, with no table or function for a key: a pass or a plain refusal
-- by buckets and fixed windows whose keys have no waiter, trailer or other numbers. At the first call that
-- is anything else it stops, and the general script goes on from there. Its arithmetic is that of
-- bucket.lua and window.lua, and a test compares the bytes that both ways store.
values = call('MGET', unpack(KEYS))
do
  local NOTHING, PASSES, FROM_FIRST_REQUEST, WINDOW_VALUE = 0, 1, -1, '<c3dddddddddddd'
  local now, position, replies_before_call = server_now, 1, 0
  -- By position, what the items of an unfinished call have replaced.
  local old_values, old_lives
  -- A call that does not pass is undone and run again as a peek, which finds whether it is refused.
  local is_peek, is_refused = false, false
  local current, _, ends_call, algorithm, pays_later, may_decide, extras, count, period, size, cost, max_wait
  local window_ends

  while position < #items do
    local index, offset, times = unpack_bytes(ITEM, items, position)
    if offset ~= current then
      current, _, ends_call, algorithm, pays_later, may_decide, _, extras, count, period, size, cost, _, max_wait =
        offset, unpack_bytes('<BBBBBBBdddddd', command_bytes, offset)
      if size < FROM_FIRST_REQUEST then
        local phase, edges = 0, 0
        if extras > 0 then phase, edges = unpack_bytes('<dd', command_bytes, offset + COMMAND_BYTES + 16) end
        window_ends = now - (now - phase) % period + period
        if edges > 0 then
          local begins
          begins, window_ends = unpack_bytes('<dd', command_bytes, offset + COMMAND_BYTES + 40)
          if now < begins or now >= window_ends then may_decide = NOTHING end
        end
      end
    end

    local value, is_plain, kept_until, a, b = values[index], may_decide ~= NOTHING, 0, 0, 0
    if is_plain and value then
      is_plain = #value == (algorithm == BUCKET and HEAD_BYTES or HEAD_BYTES + 16)
      if is_plain then
        local magic, written, skew, last_turn, last_cost, its_count, its_period, its_size
        magic, written, skew, last_turn, last_cost, its_count, its_period, its_size, kept_until, a, b =
          unpack_bytes(HEAD, value)
        is_plain = magic == MAGIC and written > 0 and written <= now and skew == 0 and last_turn == 0 and last_cost == 0
          and its_count == count and its_period == period and its_size == size
          and a >= 0 and a < 1e30 and b >= 0 and b < 1e30
      end
    end

    -- The level is that after the pass, or in a peek the present one.
    local wait, fits, expires, remaining, used, grows_in, whole_in, needed_until = 0, false, 0, 0, 0, 0, 0, 0
    if is_plain and algorithm == BUCKET then
      if (now - a) * count >= b * period - 0.001 then
        a, b = now, 0
      elseif now - a >= period then
        local periods = math.floor((now - a) / period)
        a, b = a + periods * period, b - periods * count
      end
      local missing = b + (pays_later == 1 and 0 or cost < size and cost or size) - size
      local turn = missing > 0 and a + math.ceil(missing * period / count) or a
      if turn > now then wait = turn - now end
      local left = size - b + (now - a) * count / period
      fits = wait == 0 and (times == 1 or left - left % 1 + pays_later >= cost * times)
      if not is_peek then
        b = b + cost * times
        left = size - b + (now - a) * count / period
      end
      if left >= size then
        remaining = size + pays_later
      else
        left, needed_until = left - left % 1, a + b * period / count
        remaining, used, whole_in = left < 0 and 0 or left + pays_later, size - left, needed_until - now
      end
    elseif is_plain then
      local ends = 0
      if value then
        ends, used = unpack_bytes('<dd', value, HEAD_BYTES + 1)
        is_plain = b == 1 and used == a and used > 0 and ends >= 0 and ends < 1e30
      end
      if ends <= now then
        ends, used = size == FROM_FIRST_REQUEST and now + period or window_ends, 0
      elseif size < FROM_FIRST_REQUEST and ends ~= window_ends then
        is_plain = false
      end
      if used > (cost < count and count - cost or 0) then wait = ends - now end
      fits = used + cost * times <= count
      if not is_peek then used, expires, needed_until = used + cost * times, ends, ends end
      remaining = used < count and count - used or 0
      if used > 0 then grows_in, whole_in = ends - now, ends - now end
    end

    if is_peek then
      is_refused = is_refused or wait > 0
      is_plain = is_plain and (wait == 0 or wait > max_wait and may_decide ~= PASSES) and (is_refused or ends_call == 0)
    end
    if is_plain and (is_peek or fits and needed_until > now) then
      reply_count = reply_count + 1
      if is_peek then
        replies[reply_count] = pack(RECORD, wait > 0 and REFUSED or ALLOWED, times, wait, 0, 0, 0, remaining, used, grows_in, whole_in)
      else
        replies[reply_count] = pack(RECORD, PASSED, times, 0, now, expires, 0, remaining, used, grows_in, whole_in)
        local life = lives[index]
        if ends_call == 0 then
          if not old_values then old_values, old_lives = {}, {} end
          old_values[position - next_item], old_lives[position - next_item] = value, life
        end
        if not (needed_until <= kept_until) then
          life = needed_until - now
          life = life < LINGER and 2 * life or life < CENTURY and life + LINGER or CENTURY
          kept_until, life = now + life, life / 1000000 + SPARE_SECONDS
          life = life - life % 1
        end
        lives[index] = life or 0
        values[index] = algorithm == BUCKET and pack(HEAD, MAGIC, now, 0, 0, 0, count, period, size, kept_until, a, b)
          or pack(WINDOW_VALUE, MAGIC, now, 0, 0, 0, count, period, size, kept_until, used, 1, expires, used)
      end
      position = position + ITEM_BYTES
      if ends_call == 1 then next_item, replies_before_call, is_peek, is_refused = position, reply_count, false, false end
    else
      while position > next_item and not is_peek do
        position = position - ITEM_BYTES
        index = unpack_bytes(ITEM, items, position)
        values[index], lives[index] = old_values[position - next_item], old_lives[position - next_item]
      end
      reply_count = replies_before_call
      if not is_plain or is_peek then break end
      is_peek = true
    end
  end

  if next_item > #items then
    write_changed_values()
    return reply_count == 1 and replies[1] or table.concat(replies, '', 1, reply_count)
  end
end

