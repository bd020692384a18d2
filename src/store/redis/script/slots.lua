-- Concurrency. `count` is the slots and `period` the length of a lease. `list` holds `b` leases in
-- order of arrival: holder, cost, expiry, and 1 if it has its slots or 0 if it waits for them.
-- Each lease expires by itself, so a crashed instance frees its slots while others go on.
do
  local function has_room(key, cost)
    return key.used <= max(0, key.count - cost) and time_blocked(key) == 0
  end

  local function hand_over(key)
    for _, lease in ipairs(key.leases) do
      if key.waiting == 0 then return end
      if lease.granted == 0 and key.by_holder[lease.holder] then
        if not has_room(key, lease.cost) then return end
        lease.granted, key.used, key.waiting, key.changed = 1, key.used + lease.cost, key.waiting - 1, true
      end
    end
  end

  local function add_lease(key, holder, cost, expires, granted)
    local lease = { holder = holder, cost = cost, expires = expires, granted = granted }
    key.leases[#key.leases + 1], key.by_holder[holder] = lease, lease
    key.used, key.waiting = key.used + cost * granted, key.waiting + 1 - granted
  end

  local function open(key)
    if not key.leases then
      key.leases, key.by_holder, key.used, key.waiting = {}, {}, 0, 0
      for index = 1, key.b do
        local holder, cost, expires, granted = unpack_bytes('<dddd', key.list, index * 32 - 31)
        if expires > key.now and is_sane(holder) and is_sane(cost) and (granted == 0 or granted == 1) then
          add_lease(key, holder, cost, min(expires, key.now + key.period), granted)
        end
      end
    end
    hand_over(key)
  end

  -- When a slot will be free cannot be known: any later time means "not now".
  local function find_turn(key, cost)
    return key.waiting == 0 and has_room(key, cost) and key.now or key.now + 1
  end

  local function take(key, turn, cost, holder)
    add_lease(key, holder, cost, key.now + key.period, turn == key.now and 1 or 0)
    return 0
  end

  local function release(key, holder)
    local lease = key.by_holder[holder]
    if lease then
      key.by_holder[holder], key.changed = nil, true
      key.used, key.waiting = key.used - lease.cost * lease.granted, key.waiting - 1 + lease.granted
      hand_over(key)
    end
  end

  -- An instance counts its leases up from a random number of 52 bits, so its own lie close together.
  local function count_later_holders(key, holder)
    local count = 0
    for other, lease in pairs(key.by_holder) do
      if other > holder and other < holder + 2 ^ 32 then count = count + lease.granted end
    end
    return count
  end

  -- Says whether the lease has its slots, and if not, how many later ones of its instance have.
  -- One that is not listed is added: a waiter at the back, and a holder even over the limit, since
  -- its request is running. A waiter asks often, so a young lease is left as it is.
  local function renew(key, holder, cost, has_slots)
    local lease = key.by_holder[holder]
    if not lease then
      take(key, has_slots and key.now or find_turn(key, cost), cost, holder)
      lease, key.changed = key.by_holder[holder], true
    elseif lease.expires - key.now < key.period * 0.9 then
      lease.expires, key.changed = key.now + key.period, true
    end
    if lease.granted == 1 then return true end
    return false, count_later_holders(key, holder)
  end

  local function level(key)
    return max(0, key.count - key.used), key.used, 0, 0
  end

  local function close(key)
    local entries, last_expiry = {}, 0
    for _, lease in ipairs(key.leases) do
      if key.by_holder[lease.holder] then
        entries[#entries + 1] = pack('<dddd', lease.holder, lease.cost, lease.expires, lease.granted)
        last_expiry = max(last_expiry, lease.expires)
      end
    end
    key.list, key.b = table.concat(entries), #entries
    return last_expiry
  end

  local function convert() end

  ALGORITHMS[SLOTS] = {
    entry_bytes = 32, is_leased = true, open = open, turn = find_turn, take = take, release = release,
    renew = renew, level = level, close = close, convert = convert,
  }
end

