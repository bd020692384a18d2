-- Concurrency. `count` is the slots and `period` the length of a lease. `list` holds `b` leases in
-- order of arrival: holder, cost, expiry, and 1 if it has its slots or 0 if it waits for them.
--
-- An instance has one lease for all the slots that it holds, and one for each of its first few waiters. So
-- the list grows with the instances and not with the slots. Each lease expires by itself, so a crashed
-- instance frees its slots while others go on.
do
  -- A waiter's holder is its instance's, plus 1 and a number below this.
  local WAITER_NUMBERS = 2 ^ 32

  local function has_room(key, cost)
    return key.used <= max(0, key.count - cost) and time_blocked(key) == 0
  end

  local function hand_over(key)
    for _, lease in ipairs(key.leases) do
      if key.waiting == 0 then return end
      if lease.granted == 0 and key.by_holder[lease.holder] == lease then
        if not has_room(key, lease.cost) then return end
        lease.granted, key.used, key.waiting, key.changed = 1, key.used + lease.cost, key.waiting - 1, true
      end
    end
  end

  local function add_lease(key, holder, cost, expires, granted)
    local lease = { holder = holder, cost = cost, expires = expires, granted = granted }
    key.leases[#key.leases + 1], key.by_holder[holder] = lease, lease
    key.used, key.waiting = key.used + cost * granted, key.waiting + 1 - granted
    return lease
  end

  local function remove_lease(key, lease)
    key.by_holder[lease.holder], key.changed = nil, true
    key.used, key.waiting = key.used - lease.cost * lease.granted, key.waiting - 1 + lease.granted
  end

  local function open(key)
    if not key.leases then
      key.leases, key.by_holder, key.used, key.waiting = {}, {}, 0, 0
      for index = 1, key.b do
        local holder, cost, expires, granted = unpack_bytes('<dddd', key.list, index * 32 - 31)
        local is_sound = is_sane(holder) and is_sane(cost) and (granted == 0 or granted == 1)
        if expires > key.now and is_sound and not key.by_holder[holder] then
          add_lease(key, holder, cost, min(expires, key.now + key.period), granted)
        end
      end
    end
    hand_over(key)
  end

  local function held_by(key, holder)
    local lease = key.by_holder[holder]
    return lease and lease.cost * lease.granted or 0
  end

  local function set_held(key, holder, slots, expires)
    if key.by_holder[holder] then remove_lease(key, key.by_holder[holder]) end
    if slots > 0 then add_lease(key, holder, slots, expires, 1) end
    key.changed = true
  end

  -- When a slot will be free cannot be known: any later time means "not now".
  local function find_turn(key, cost, command)
    local passes = key.waiting == 0 and has_room(key, cost)
    if passes and command then
      local held = held_by(key, command.holder)
      passes = held == 0 and command.max_held > 0 or held + cost <= command.max_held
    end
    return passes and key.now or key.now + 1
  end

  local function take(key, _, cost, holder)
    set_held(key, holder, held_by(key, holder) + cost, key.now + key.period)
    return 0
  end

  -- See `SlotReport` in remote/command.rs. Says whether the instance had a lease for slots, and returns
  -- a bit for each waiter that has got its slots. A waiter is polled often, so a young lease is left as it is.
  local function report(key, command)
    -- Instances may differ in their leases, and the key's length must cut none short.
    if command.period > key.period then key.period = command.period end
    local holder, expires, renew_before = command.holder, key.now + command.period, key.now + command.period * 0.9
    local own, held = key.by_holder[holder], held_by(key, holder)
    local slots = max(command.held, min(held + command.change, command.held + command.requested))
    if slots ~= held or own and (own.expires < renew_before or command.change == 0 and #command.waiters == 0) then
      set_held(key, holder, slots, expires)
    end

    local waiters, is_listed = {}, {}
    for index = 1, #command.waiters, 2 do
      local number, cost = holder + 1 + command.waiters[index], command.waiters[index + 1]
      local lease = key.by_holder[number] or add_lease(key, number, cost, 0, 0)
      if lease.expires < renew_before then lease.expires, key.changed = expires, true end
      waiters[#waiters + 1], is_listed[number] = lease, true
    end
    for number, lease in pairs(key.by_holder) do
      if number > holder and number <= holder + WAITER_NUMBERS and not is_listed[number] then remove_lease(key, lease) end
    end
    hand_over(key)

    local granted = 0
    for index = #waiters, 1, -1 do granted = 2 * granted + waiters[index].granted end
    return own ~= nil, granted
  end

  local function level(key)
    return max(0, key.count - key.used), key.used, 0, 0
  end

  local function close(key)
    local entries, last_expiry = {}, 0
    for _, lease in ipairs(key.leases) do
      if key.by_holder[lease.holder] == lease then
        entries[#entries + 1] = pack('<dddd', lease.holder, lease.cost, lease.expires, lease.granted)
        last_expiry = max(last_expiry, lease.expires)
      end
    end
    key.list, key.b = table.concat(entries), #entries
    return last_expiry
  end

  local function convert() end

  ALGORITHMS[SLOTS] = {
    entry_bytes = 32, is_leased = true, open = open, turn = find_turn, take = take, report = report,
    level = level, close = close, convert = convert,
  }
end

