-- A token bucket that is shared between tenants: the twin of src/algorithm/fair_bucket.rs. Each
-- tenant's recent use is a key of its own, and so is that of all strangers together.
do
  local FADE_REFILLS, MAX_RESERVED_SHARE, TIME_CONSTANTS_KEPT, SEARCH_STEPS = 4, 0.8, 8, 20
  local USE_MAGIC, USE = 'fs1', '<c3dd'
  -- By index into KEYS. A use has no `tokens` while its tenant is a stranger.
  local uses = {}

  local function time_constant(key)
    return FADE_REFILLS * key.size * key.period / key.count
  end

  local function use_at(key, index)
    if not uses[index] then
      local value, use = values[index], {}
      if value and #value >= 19 then
        local magic, tokens, as_of = unpack_bytes(USE, value)
        local age = server_now - as_of
        if magic == USE_MAGIC and is_sane(tokens) and age < TIME_CONSTANTS_KEPT * time_constant(key) then
          use.tokens = tokens * math.exp(-max(0, age) / time_constant(key))
        end
      end
      uses[index] = use
    end
    return uses[index]
  end

  local function wait(key, order)
    local share = order.share
    local tokens = use_at(key, share.tenant).tokens or use_at(key, share.strangers).tokens or 0
    local full_in, interval = max(0, key.algorithm.close(key) - key.now), key.period / key.count
    local function may_take_after(time)
      local part = (tokens * math.exp(-time / time_constant(key)) + order.cost) / (FADE_REFILLS * key.size * share.weight)
      return key.size - (full_in - time) / interval >= order.cost + MAX_RESERVED_SHARE * key.size * min(1, part)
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

  local function take(key, order)
    local own = use_at(key, order.share.tenant)
    if not own.tokens then charge(key, use_at(key, order.share.strangers), order.cost) end
    charge(key, own, order.cost)
  end

  local function store_all()
    for index, use in pairs(uses) do
      if use.life then
        local seconds = string.format('%d', use.life / 1000000 + SPARE_SECONDS)
        call('SETEX', KEYS[index], seconds, pack(USE, USE_MAGIC, use.tokens, server_now))
      end
    end
  end

  fairness = { wait = wait, take = take, store_all = store_all }
end

