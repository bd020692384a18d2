-- Holds: the part of a key's charges whose true cost is not known yet. They are charged like any
-- other cost, and `key.holds` lists them beside that.
--
-- The holds that one instance takes within a third of a lease share a `holder` number, and an entry
-- for each window that they are booked in. A hold finds its entry again by the holder and the entry's
-- `number`. The instance renews the holder while any of its holds is open. An entry that lapses is
-- simply dropped, which makes its amount final.
do
  local HOLDS_MAGIC, HOLDS_HEAD, HOLDS_HEAD_BYTES, ENTRY, ENTRY_BYTES = 'ho1', '<c3d', 11, '<ddddd', 40
  -- Where a charge is booked: the end of its window, 0 in a bucket, and RESET_AWAY after a reset.
  local RESET_AWAY = -1

  local function read(key, bytes, position)
    if #bytes < position + HOLDS_HEAD_BYTES - 1 then return end
    local magic, count = unpack_bytes(HOLDS_HEAD, bytes, position)
    position = position + HOLDS_HEAD_BYTES
    if magic ~= HOLDS_MAGIC or not (count * ENTRY_BYTES <= #bytes - position + 1) then return end
    key.holds = {}
    for index = 0, count - 1 do
      local holder, number, epoch, amount, lapses = unpack_bytes(ENTRY, bytes, position + index * ENTRY_BYTES)
      if lapses > key.now and lapses < CENTURY * 3 and is_sane(number) and is_sane(amount) and is_sane(epoch + 1) then
        key.holds[#key.holds + 1] = { holder = holder, number = number, epoch = epoch, amount = amount, lapses = lapses }
      end
    end
  end

  -- Returns the bytes to store, and until when they are needed.
  local function write(key)
    local entries, last_lapse = {}, 0
    for _, hold in ipairs(key.holds) do
      if hold.amount > 0 then
        entries[#entries + 1] = pack(ENTRY, hold.holder, hold.number, hold.epoch, hold.amount, hold.lapses)
        last_lapse = max(last_lapse, hold.lapses)
      end
    end
    return #entries > 0 and pack(HOLDS_HEAD, HOLDS_MAGIC, #entries) .. table.concat(entries) or '', last_lapse
  end

  local function total(key)
    if not key.held then
      key.held = 0
      for _, hold in ipairs(key.holds or {}) do
        if hold.epoch == 0 or hold.epoch > key.now then key.held = key.held + hold.amount end
      end
    end
    return key.held
  end

  -- `epoch` is what the algorithm's `take` has returned, and `amount` may be that of several requests.
  -- Returns the entry's number.
  local function add(key, order, epoch, amount)
    key.holds, key.held = key.holds or {}, total(key) + amount
    local number = 0
    for index = #key.holds, 1, -1 do
      local hold = key.holds[index]
      if hold.holder == order.holder then
        if hold.epoch == epoch then
          hold.amount, hold.lapses = hold.amount + amount, key.now + order.lease
          return hold.number
        end
        -- A holder's entries are listed in the order of their numbers, and only its last can be current.
        number = (hold.number + 1) % 65536
        break
      end
    end
    key.holds[#key.holds + 1] =
      { holder = order.holder, number = number, epoch = epoch, amount = amount, lapses = key.now + order.lease }
    return number
  end

  -- Ends a hold. Returns the epoch that its charge is in now, or nil if a reset has left nothing to
  -- refund. A hold that has lapsed is looked for where it was `booked`.
  local function remove(key, order, booked)
    for _, hold in ipairs(key.holds or {}) do
      if hold.holder == order.holder and hold.number == order.entry then
        hold.amount, key.held, key.changed = max(0, hold.amount - order.cost), nil, true
        return hold.epoch ~= RESET_AWAY and hold.epoch or nil
      end
    end
    return booked
  end

  local function renew(key, order)
    for _, hold in ipairs(key.holds or {}) do
      if hold.holder == order.holder then hold.lapses, key.changed = key.now + order.lease, true end
    end
    return true
  end

  -- `moves` has the new epoch for each old one, and is nil for a reset. The list is replaced, since a
  -- peek's copy of the key shares it.
  local function follow(key, moves)
    local moved = {}
    for index, hold in ipairs(key.holds) do
      local epoch = moves and (moves[hold.epoch] or hold.epoch) or RESET_AWAY
      moved[index] = { holder = hold.holder, number = hold.number, epoch = epoch, amount = hold.amount, lapses = hold.lapses }
    end
    key.holds, key.held = moved, nil
  end

  -- How long the order would wait for the limit and for a block, if every hold were refunded.
  local function wait_without(key, order)
    local algorithm, a, b, count = key.algorithm, key.a, key.b, key.count
    -- In a window the holds are taken to be the newest charges, as they nearly always are.
    if algorithm.capacity then algorithm.refund(key, key.now, 0, total(key)) else key.count = count + total(key) end
    local turn = algorithm.turn(key, order.cost, order)
    key.a, key.b, key.count = a, b, count
    return max(turn - key.now, time_blocked(key))
  end

  -- The part of `wait` that no settlement can take away.
  local function certain_wait(key, order, wait)
    if wait == 0 or total(key) == 0 then return wait end
    return max(wait_without(key, order), key.last_turn - key.now)
  end

  holds = {
    read = read, write = write, total = total, add = add, remove = remove, renew = renew, follow = follow,
    wait_without = wait_without, certain_wait = certain_wait,
  }
end

