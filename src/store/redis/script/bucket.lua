-- Token and leaky bucket. `size` is the burst. The bucket was full at time `a` and `b` tokens have
-- been taken since, so tokens add up as whole numbers and no rounding builds up.
do
  -- Only a refund or a change of limit leaves a fraction of a token, and its rounding must not count.
  local function is_full(key, time)
    return (time - key.a) * key.count >= key.b * key.period - 0.001
  end

  -- Whole periods are taken off both, so that a bucket which is never full keeps small numbers.
  local function open(key)
    if is_full(key, key.now) then
      key.a, key.b = key.now, 0
    elseif key.now - key.a >= key.period then
      local periods = floor((key.now - key.a) / key.period)
      key.a, key.b = key.a + periods * key.period, key.b - periods * key.count
    end
  end

  local function find_turn(key, cost, limit)
    local missing = key.b + (limit.pays_later and 0 or cost < key.size and cost or key.size) - key.size
    return missing <= 0 and key.a or key.a + ceil(missing * key.period / key.count)
  end

  local function take(key, turn, cost)
    -- A turn is rounded up, and that microsecond must not count as idle time.
    if turn > key.now and is_full(key, turn - 1) then key.a, key.b = turn, 0 end
    key.b = key.b + cost
    return 0
  end

  local function refund(key, turn, _, amount)
    -- Time that has drained from a leaky bucket cannot be reused. It moves `a`, which keeps `b` whole.
    if key.size == 0 and key.now > turn then
      if (key.now - turn) * key.count >= amount * key.period then return end
      key.a = key.a + (key.now - turn)
    end
    -- A reserved turn may have put `a` in the future, and a refund can reach back before that.
    if amount > key.b and key.a > key.now then
      key.a, key.b = key.now, key.b + (key.a - key.now) * key.count / key.period
    end
    key.b = max(0, key.b - amount)
    open(key)
  end

  local function level(key, time, limit)
    local left = key.size - key.b + (time - key.a) * key.count / key.period
    if left >= key.size then return limit.pays_later and key.size + 1 or key.size, 0, 0, 0 end
    local whole_in, tokens = key.a + key.b * key.period / key.count - time, left - left % 1
    return tokens < 0 and 0 or limit.pays_later and tokens + 1 or tokens, key.size - tokens, 0, whole_in
  end

  local function capacity(key, limit)
    return key.size + (limit.pays_later and 1 or 0)
  end

  local function close(key)
    return key.a + key.b * key.period / key.count
  end

  -- Keeps the used share of the capacity as of `time`; holds and debt keep their number of tokens.
  local function convert(key, time, limit)
    local missing = max(0, key.b - (time - key.a) * key.count / key.period)
    local used = min(max(0, missing - (key.holds and holds.total(key) or 0)), key.size)
    key.a, key.b = time, missing - used + (used > 0 and used * limit.size / key.size or 0)
  end

  ALGORITHMS[BUCKET] = {
    entry_bytes = 0, open = open, turn = find_turn, take = take, refund = refund, level = level,
    capacity = capacity, close = close, convert = convert,
  }
end

