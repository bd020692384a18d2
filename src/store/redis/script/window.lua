-- Fixed window, sliding window and sliding log. `size` is the shape, or a sliding window's cells.
-- `list` holds `b` charges, oldest first, each its expiry and amount; `a` is their total. It stays
-- a string, and only the entries that matter are read.
do
  -- Months are −3, and aligned too.
  local LOG, FROM_FIRST_REQUEST, ALIGNED = 0, -1, -2

  -- Of a long log only the start has been read, which is all that a refusal needs.
  local function read_whole_list(key)
    local start = HEAD_BYTES + key.dropped * 16
    key.list = substring(call('MGET', key.name)[1], start + 1, start + key.b * 16)
  end

  local function charge_at(key, index)
    if index * 16 > #key.list then read_whole_list(key) end
    local expires, amount = unpack_bytes('<dd', key.list, index * 16 - 15)
    return expires, amount
  end

  -- An amount of 0 removes the entry.
  local function set_charge(key, index, expires, amount)
    local entry = amount > 0 and pack('<dd', expires, amount) or ''
    key.list = key.b == 1 and index == 1 and entry
      or substring(key.list, 1, index * 16 - 16) .. entry .. substring(key.list, index * 16 + 1)
    key.b = #key.list / 16
  end

  -- The first edge after `time`. A calendar lists the edges around the present, or else gives the
  -- `phase` by which they follow each multiple of the period.
  local function end_of_window(key, time, period)
    local calendar, date = key.calendar, time - key.skew
    for index = 1, calendar and #calendar or 0 do
      if calendar[index] > date then return calendar[index] + key.skew end
    end
    return time - (date - (calendar and calendar.phase or 0)) % period + period
  end

  local function expiry(key, turn, newest)
    local shape = key.size
    if shape > LOG then
      local cell = ceil(key.period / shape)
      return turn - (turn - key.skew) % cell + cell + key.period
    elseif shape ~= LOG and newest > turn then
      -- A fixed window that is open runs to its end.
      return newest
    elseif shape == LOG or shape == FROM_FIRST_REQUEST then
      return turn + key.period
    end
    return end_of_window(key, turn, key.period)
  end

  local function is_sound(key)
    if key.b == 0 then return key.a == 0 end
    local oldest, first_amount = charge_at(key, 1)
    if not (is_sane(oldest) and is_sane(key.a - first_amount)) then return false end
    if key.b == 1 then return true end
    local newest, last_amount = charge_at(key, floor(#key.list / 16))
    return is_sane(newest - oldest) and is_sane(key.a - last_amount)
  end

  local function open(key)
    local expired = 0
    while expired < key.b do
      local expires, amount = charge_at(key, expired + 1)
      if expires > key.now then break end
      expired, key.a = expired + 1, key.a - amount
    end
    if expired > 0 then
      key.list, key.b, key.dropped = substring(key.list, expired * 16 + 1), key.b - expired, key.dropped + expired
    end
    if key.b == 0 or not is_sane(key.a) then
      key.a, key.b, key.list = 0, 0, ''
      if key.anchor_source then key.anchor_source = nil end
    end
  end

  local function find_turn(key, cost)
    local alive, may_be_alive, turn = key.a, cost < key.count and key.count - cost or 0, key.now
    for index = 1, key.b do
      if alive <= may_be_alive then break end
      local expires, amount = charge_at(key, index)
      alive, turn = alive - amount, expires
    end
    return turn
  end

  local function note_anchor(key)
    if key.calendar and key.calendar.anchor > RULE_ANCHOR then
      key.anchor_source = max(key.anchor_source or 0, key.calendar.anchor)
    end
  end

  local function take(key, turn, cost)
    local newest, amount = 0, 0
    if key.b > 0 then newest, amount = charge_at(key, key.b) end
    local expires = expiry(key, turn, newest)
    if expires <= newest then
      expires = newest
      set_charge(key, key.b, expires, amount + cost)
    else
      set_charge(key, key.b + 1, expires, cost)
    end
    key.a = key.a + cost
    note_anchor(key)
    return expires
  end

  local function refund(key, _, charged_expiry, refund)
    for index = key.b, 1, -1 do
      local expires, amount = charge_at(key, index)
      if expires == charged_expiry then
        key.a = key.a - min(refund, amount)
        set_charge(key, index, expires, amount - refund)
      end
      if expires <= charged_expiry then return end
    end
  end

  -- Adds what passed in an outage to the window that it passed in, or takes a negative amount off. The
  -- instance has reckoned that window to end at about `ends`.
  local function charge(key, ends, amount)
    if key.size <= ALIGNED then
      -- The window may have turned a moment before the instance thinks. If the two differ by more, they
      -- follow other anchors, and the charge is of the present window.
      local is_about_to_end = ends - key.now < min(60000000, key.period / 4)
      if is_about_to_end and end_of_window(key, ends - key.period / 2, key.period) <= key.now then return end
      ends = end_of_window(key, key.now, key.period)
    elseif key.size > LOG then
      local cell = ceil(key.period / key.size)
      ends = min(ends - (ends - key.skew - key.period) % cell + cell, expiry(key, key.now, 0))
    else
      ends = min(ends, key.now + key.period)
    end
    if ends <= key.now then return end
    if key.b * 16 > #key.list then read_whole_list(key) end
    -- Afterwards `index` is that of the newest entry which expires no later. A fixed window that is open
    -- takes the charge, wherever it ends.
    local index = key.b
    if key.size < LOG and key.b > 0 then ends = charge_at(key, 1) end
    while index > 0 and charge_at(key, index) > ends do index = index - 1 end
    if amount > 0 then
      local expires, old = 0, 0
      if index > 0 then expires, old = charge_at(key, index) end
      local before = substring(key.list, 1, (expires == ends and index - 1 or index) * 16)
      key.list = before .. pack('<dd', ends, expires == ends and old + amount or amount) .. substring(key.list, index * 16 + 1)
      key.a, key.b = key.a + amount, #key.list / 16
      return note_anchor(key)
    end
    -- A refund comes out of the entries that are nearest to its window.
    while amount < 0 and key.b > 0 do
      local is_later = index < key.b and (index == 0 or charge_at(key, index + 1) - ends < ends - charge_at(key, index))
      local nearest = is_later and index + 1 or index
      local expires, old = charge_at(key, nearest)
      local taken = old > 0 and min(old, -amount) or 0
      set_charge(key, nearest, expires, taken > 0 and old - taken or 0)
      key.a, amount, index = key.a - taken, amount + taken, nearest - 1
    end
  end

  local function level(key, time)
    local alive = key.a
    for index = 1, key.b do
      local expires, amount = charge_at(key, index)
      if expires > time then
        local newest = index == key.b and expires or key.b * 16 > #key.list and key.newest or charge_at(key, key.b)
        return alive < key.count and key.count - alive or 0, alive, expires - time, newest - time
      end
      alive = alive - amount
    end
    return key.count, 0, 0, 0
  end

  local function close(key)
    return key.b > 0 and (charge_at(key, key.b)) or 0
  end

  -- Whether the key's calendar has an anchor that its open window does not follow. A call that lacks
  -- the anchor of the key's plan brings a more general one, and has not chosen that.
  local function has_other_anchor(key, limit)
    local calendar = key.calendar
    if not calendar or calendar.anchor < (key.anchor_source or RULE_ANCHOR) then return false end
    for index = 1, key.b do
      local ends = charge_at(key, index)
      if ends > key.now then
        local is_known = #calendar == 0 or ends - key.skew <= calendar[#calendar]
        return is_known and end_of_window(key, ends - 1, limit.period) ~= ends
      end
    end
    return false
  end

  local function convert(key, time, limit)
    if key.period == limit.period then
      local are_fixed = key.size < LOG and limit.size < LOG
      if (are_fixed or key.size == limit.size) and not has_other_anchor(key, limit) then return end
      -- A plan comes in force with its request.
      if key.calendar and key.calendar.anchor > RULE_ANCHOR then time = key.now end
    end
    local old = { name = key.name, dropped = key.dropped, list = key.list, b = key.b, period = key.period }
    local earliest, moves = (key.size <= ALIGNED or limit.size <= ALIGNED) and time or 0, {}
    key.a, key.b, key.list, key.period, key.size, key.anchor_source = 0, 0, '', limit.period, limit.size, nil
    for index = 1, old.b do
      local expires, amount = charge_at(old, index)
      -- A sliding window books a charge at its cell's end, which may not have come yet.
      local charged_at = max(earliest, min(expires - old.period, max(time, key.last_turn)))
      if expires > time then moves[expires] = take(key, charged_at, amount) end
    end
    if key.holds then
      -- A log's charges all move alike, also those that have been refunded since they were listed.
      local shift = key.size == LOG and key.period - old.period or 0
      holds.follow(key, function(epoch) return moves[epoch] or epoch > time and epoch + shift or epoch end)
    end
  end

  ALGORITHMS[WINDOW] = {
    entry_bytes = 16, is_sound = is_sound, open = open, turn = find_turn, take = take, refund = refund,
    charge = charge, level = level, close = close, convert = convert, has_other_anchor = has_other_anchor,
  }
end

