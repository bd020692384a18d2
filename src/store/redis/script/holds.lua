-- Holds: the part of a key's charges whose true cost is not known yet. They are charged like any
-- other cost, and `key.holds` lists them beside that.
--
-- The holds that one instance takes within a third of a lease share a `holder` number, and an entry
-- for each window that they are booked in. A hold finds its entry again by the holder and the entry's
-- `number`. The instance renews the holder while any of its holds is open. An entry that lapses is
-- simply dropped, which makes its amount final.
do
  local HOLDS_MAGIC, ENTRY, ENTRY_BYTES = 'ho1', '<dddddd', 48
  -- In a sliding log each charge has an epoch of its own. Past this many entries, a holder's charges
  -- share one all the same, and count as held until the last of them expires.
  local MAX_EXACT_ENTRIES = 32
  -- Where a charge is booked: the end of its window, 0 in a bucket, and RESET_AWAY after a reset.
  local RESET_AWAY = -1

  local function read(key, bytes, position)
    if #bytes < position + LIST_HEAD_BYTES - 1 then return end
    local magic, count = unpack_bytes(LIST_HEAD, bytes, position)
    position = position + LIST_HEAD_BYTES
    if magic ~= HOLDS_MAGIC or not (count * ENTRY_BYTES <= #bytes - position + 1) then return end
    key.holds = {}
    for index = 0, count - 1 do
      local holder, number, booked, epoch, amount, lapses = unpack_bytes(ENTRY, bytes, position + index * ENTRY_BYTES)
      local is_open = lapses > key.now and lapses < CENTURY * 3 and (epoch > key.now or epoch == 0 or epoch == RESET_AWAY)
      if is_open and is_sane(number) and is_sane(amount) and is_sane(booked) and is_sane(epoch + 1) then
        key.holds[#key.holds + 1] =
          { holder = holder, number = number, booked = booked, epoch = epoch, amount = amount, lapses = lapses }
      end
    end
  end

  -- Returns the bytes to store, and until when they are needed.
  local function write(key)
    local entries, last_lapse = {}, 0
    for _, hold in ipairs(key.holds) do
      if hold.amount > 0 then
        entries[#entries + 1] = pack(ENTRY, hold.holder, hold.number, hold.booked, hold.epoch, hold.amount, hold.lapses)
        last_lapse = max(last_lapse, hold.lapses)
      end
    end
    return #entries > 0 and pack(LIST_HEAD, HOLDS_MAGIC, #entries) .. table.concat(entries) or '', last_lapse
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
  local function add(key, command, epoch, amount)
    key.holds, key.held = key.holds or {}, total(key) + amount
    -- Numbers start from the time, so that a list which some writer has dropped is not taken for the old one.
    local number = key.now % 2 ^ 32
    local shares_entry = key.size == 0 and epoch > 0 and #key.holds >= MAX_EXACT_ENTRIES
    for index = #key.holds, 1, -1 do
      local hold = key.holds[index]
      if hold.holder == command.holder then
        if hold.epoch == hold.booked and (hold.epoch == epoch or shares_entry) then
          hold.booked, hold.epoch = max(hold.epoch, epoch), max(hold.epoch, epoch)
          hold.amount, hold.lapses = hold.amount + amount, key.now + command.lease
          return hold.number
        end
        -- Only a holder's last entry can be current.
        number = max(number, hold.number + 1) % 2 ^ 32
        break
      end
    end
    key.holds[#key.holds + 1] =
      { holder = command.holder, number = number, booked = epoch, epoch = epoch, amount = amount, lapses = key.now + command.lease }
    return number
  end

  -- Ends a hold. Returns the epoch that its charge is in now, or nil if a reset has left nothing to
  -- refund. A hold that has lapsed is looked for where it was `booked`.
  local function remove(key, command, booked)
    for _, hold in ipairs(key.holds or {}) do
      if hold.holder == command.holder and hold.number == command.entry then
        hold.amount, key.held, key.changed = max(0, hold.amount - command.cost), nil, true
        return hold.epoch ~= RESET_AWAY and booked + hold.epoch - hold.booked or nil
      end
    end
    return booked
  end

  local function renew(key, command)
    for _, hold in ipairs(key.holds or {}) do
      if hold.holder == command.holder then hold.lapses, key.changed = key.now + command.lease, true end
    end
    return true
  end

  -- `move` gives the new epoch for an old one. The list is replaced, since a peek's copy of the key shares it.
  local function follow(key, move)
    local moved = {}
    for index, hold in ipairs(key.holds) do
      moved[index] = {
        holder = hold.holder, number = hold.number, booked = hold.booked, amount = hold.amount, lapses = hold.lapses,
        epoch = hold.epoch == RESET_AWAY and RESET_AWAY or move(hold.epoch),
      }
    end
    key.holds, key.held = moved, nil
  end

  local function reset(key)
    follow(key, function() return RESET_AWAY end)
  end

  -- How long the command would wait for the limit and for a block, if every hold were refunded.
  local function wait_without(key, command)
    local algorithm, a, b, count = key.algorithm, key.a, key.b, key.count
    -- In a window the holds are taken to be the newest charges, as they nearly always are.
    if algorithm.capacity then algorithm.refund(key, key.now, 0, total(key)) else key.count = count + total(key) end
    local turn = algorithm.turn(key, command.cost, command)
    key.a, key.b, key.count = a, b, count
    return max(turn - key.now, time_blocked(key))
  end

  -- The part of `wait` that no settlement can take away.
  local function certain_wait(key, command, wait)
    if wait == 0 or total(key) == 0 then return wait end
    return max(wait_without(key, command), key.last_turn - key.now)
  end

  holds = {
    read = read, write = write, total = total, add = add, remove = remove, renew = renew, follow = follow,
    reset = reset, wait_without = wait_without, certain_wait = certain_wait,
  }
end

