-- Warm-up. `size` is the warm-up time, `a` how long the key is still busy, and `b` its warmth.
-- Both are lengths of time rather than dates, which keeps their fractions of a microsecond.
do
  local function time_between(key, colder, warmer)
    local ahead, left = max(0, key.size - 2 * colder), max(0, key.size - 2 * warmer)
    return warmer - colder + (ahead * ahead - left * left) / (2 * key.size)
  end

  local function pass_time(key, time)
    if time > key.a then
      key.b = max(0, min(key.b, key.size) - (time - key.a))
    end
    key.a = max(0, key.a - time)
  end

  local function open(key)
    pass_time(key, key.now - key.as_of)
    key.as_of = key.now
  end

  local function find_turn(key)
    -- Less than a nanosecond is rounding, not a reason to wait.
    return key.now + ceil(key.a - 0.001)
  end

  local function take(key, turn, cost)
    -- A turn is rounded up, and that microsecond must not count as idle time. A block does.
    local idle = turn - key.now - key.a
    if idle > 1 then key.a, key.b = turn - key.now, max(0, min(key.b, key.size) - idle) end
    local warmer = key.b + cost * key.period / key.count
    key.a, key.b = key.a + time_between(key, key.b, warmer), warmer
    return 0
  end

  local function refund(key, _, _, amount)
    if key.a > 0 then
      local colder = max(0, key.b - amount * key.period / key.count)
      local returned = time_between(key, colder, key.b)
      key.b = colder
      pass_time(key, returned)
    end
  end

  local function level(key, time)
    local whole_in = find_turn(key) - time
    if whole_in > 0 then return 0, 1, 0, whole_in end
    return 1, 0, 0, 0
  end

  local function capacity()
    return 1
  end

  local function close(key)
    return key.now + key.a + min(key.b, key.size)
  end

  local function convert(key, time, limit)
    pass_time(key, time - key.as_of)
    key.as_of = time
    -- What is final keeps its share. Holds keep their tokens, so that a refund undoes all of their time.
    local held = key.holds and key.a > 0 and holds.total(key) or 0
    local scale, colder = (limit.period / limit.count) / (key.period / key.count), max(0, key.b - held * key.period / key.count)
    local final_time, base = key.a - time_between(key, colder, key.b), colder * limit.size / key.size
    key.b = base + (key.b - colder) * scale
    local held_time = time_between(limit, base, key.b)
    key.a = final_time > 0 and final_time * scale + held_time or min(key.a * scale, held_time)
  end

  ALGORITHMS[WARM_UP] = {
    entry_bytes = 0, open = open, turn = find_turn, take = take, refund = refund, level = level,
    capacity = capacity, close = close, convert = convert,
  }
end

