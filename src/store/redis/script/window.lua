-- Fixed window, sliding window and sliding log. `size` is the shape, or a sliding window's cells.
-- `list` holds `b` charges, oldest first, each its expiry and amount; `a` is their total. It stays
-- a string, and only the entries that matter are read.
do
  local LOG, FROM_FIRST_REQUEST, ALIGNED, MONTH = 0, -1, -2, -3
  local DAY = 86400000000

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

  local function first_day_of(year)
    return 365 * (year - 1970) + floor((year - 1) / 4) - floor((year - 1) / 100) + floor((year - 1) / 400) - 477
  end

  -- The first day and the length of the month that holds `day`.
  local function month_holding(day)
    local year = 1969 + floor(day / 366)
    for _ = 1, 3 do
      if first_day_of(year + 1) <= day then year = year + 1 end
    end
    local first = first_day_of(year)
    for _, length in ipairs({ 31, first_day_of(year + 1) - first - 337, 31, 30, 31, 30, 31, 31, 30, 31, 30 }) do
      if day < first + length then return first, length end
      first = first + length
    end
    return first, 31
  end

  -- A month's `anchor` is its day, counted from 0, plus 32 times the seconds from that day's start.
  local function end_of_month(time, anchor)
    local day_of_month = anchor % 32
    local shift = (anchor - day_of_month) / 32 * 1000000
    local today = floor((time - shift) / DAY)
    local first, length = month_holding(today)
    if first + min(day_of_month, length - 1) <= today then first, length = month_holding(first + length) end
    return (first + min(day_of_month, length - 1)) * DAY + shift
  end

  local function expiry(key, turn, newest)
    local shape, date = key.size, turn - key.skew
    if shape == FROM_FIRST_REQUEST and newest > turn then
      return newest
    elseif shape == FROM_FIRST_REQUEST or shape == LOG then
      return turn + key.period
    elseif shape == MONTH then
      return end_of_month(date, key.anchor or 0) + key.skew
    elseif shape == ALIGNED then
      return turn - (date - (key.anchor or 0)) % key.period + key.period
    end
    local cell = ceil(key.period / shape)
    return turn - date % cell + cell + key.period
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

  local function convert(key, time, limit)
    if key.period == limit.period and key.size == limit.size and key.anchor == limit.anchor then return end
    local old = { name = key.name, dropped = key.dropped, list = key.list, b = key.b, period = key.period }
    local by_calendar = key.size <= ALIGNED or limit.size <= ALIGNED
    key.a, key.b, key.list, key.period, key.size, key.anchor = 0, 0, '', limit.period, limit.size, limit.anchor
    for index = 1, old.b do
      local expires, amount = charge_at(old, index)
      -- A sliding window books a charge at its cell's end, which may not have come yet.
      local charged_at = by_calendar and time or min(expires - old.period, max(time, key.last_turn))
      if expires > time then take(key, charged_at, amount) end
    end
  end

  ALGORITHMS[WINDOW] = {
    entry_bytes = 16, is_sound = is_sound, open = open, turn = find_turn, take = take, refund = refund,
    level = level, close = close, convert = convert,
  }
end

