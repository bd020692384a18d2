-- A token bucket that is shared between tenants: the twin of src/algorithm/fair_bucket.rs. Each
-- tenant's recent use is a key of its own, and so is that of all new tenants together.
do
  local FADE_REFILLS, MAX_RESERVED_SHARE, TIME_CONSTANTS_KEPT, SEARCH_STEPS = 4, 0.8, 8, 20
  local RESERVED_WHEN_ALONE, MAX_SHARE_ABOVE_RESERVE = 0.05, 0.1
  local USE_MAGIC, USE, USE_BYTES, BURST = 'fs1', '<c3dd', 19, '<dd'
  -- By index into KEYS. A use has no `tokens` while its tenant is new.
  local uses = {}

  local function time_constant(key)
    return FADE_REFILLS * key.size * key.period / key.count
  end

  local function use_at(key, index)
    if not uses[index] then
      local value, use = values[index], { burst_left = 0, full_at = 0 }
      if value and #value >= USE_BYTES then
        local magic, tokens, as_of = unpack_bytes(USE, value)
        local age = server_now - as_of
        if magic == USE_MAGIC and is_sane(tokens) and age < TIME_CONSTANTS_KEPT * time_constant(key) then
          use.tokens = tokens * math.exp(-max(0, age) / time_constant(key))
          if #value >= USE_BYTES + 16 then use.burst_left, use.full_at = unpack_bytes(BURST, value, USE_BYTES + 1) end
        end
      end
      uses[index] = use
    end
    return uses[index]
  end

  -- What a tenant may still take as one that is alone, from a bucket that will be full in `full_in`.
  local function burst_left(key, use, full_in)
    if full_in == 0 then return key.size end
    return key.now + full_in - use.full_at <= key.period / key.count / 2 and use.burst_left or 0
  end

  local function wait(key, command)
    local share, own = command.share, use_at(key, command.share.tenant)
    local tokens = own.tokens or use_at(key, share.new_tenants).tokens or 0
    local full_in, interval = max(0, key.algorithm.close(key) - key.now), key.period / key.count
    local is_alone = burst_left(key, own, full_in) >= command.cost
    local above_reserve = min(command.cost, max(1, MAX_SHARE_ABOVE_RESERVE * key.size))
    local function may_take_after(time)
      local part = (tokens * math.exp(-time / time_constant(key)) + command.cost) / (FADE_REFILLS * key.size * share.weight)
      local needed = above_reserve + MAX_RESERVED_SHARE * key.size * min(1, part)
      if is_alone then needed = min(needed, max(3, RESERVED_WHEN_ALONE * key.size)) end
      return key.size - (full_in - time) / interval >= needed
    end
    if may_take_after(0) then return 0 end
    local too_early, enough = 0, full_in
    for _ = 1, SEARCH_STEPS do
      local middle = (too_early + enough) / 2
      if may_take_after(middle) then enough = middle else too_early = middle end
    end
    return ceil(enough)
  end

  local function charge(key, use, cost)
    use.tokens, use.life = (use.tokens or 0) + cost, min(CENTURY, TIME_CONSTANTS_KEPT * time_constant(key))
  end

  -- Is called before the bucket is charged.
  local function take(key, command)
    local own, full_in = use_at(key, command.share.tenant), max(0, key.algorithm.close(key) - key.now)
    own.burst_left = max(0, burst_left(key, own, full_in) - command.cost)
    own.full_at = key.now + full_in + command.cost * key.period / key.count
    if not own.tokens then charge(key, use_at(key, command.share.new_tenants), command.cost) end
    charge(key, own, command.cost)
  end

  local function store_all()
    for index, use in pairs(uses) do
      if use.life then
        local seconds = string.format('%d', floor(use.life / 1000000 + SPARE_SECONDS))
        call('SETEX', KEYS[index], seconds, pack(USE, USE_MAGIC, use.tokens, server_now) .. pack(BURST, use.burst_left, use.full_at))
      end
    end
  end

  fairness = { wait = wait, take = take, store_all = store_all }
end

