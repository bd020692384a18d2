-- From a stored value to a key, and back. A key is read once and written at most once, however many
-- items name it.

-- How much of a long log is read at first.
local START_BYTES = HEAD_BYTES + 32 * 16

-- Returns the value, or else the start of a longer one and its tail: the newest entry and all
-- that follows it. GETRANGE fails on a key of another type, and for a user who may not run it.
local function read_log(name)
  local start = redis.pcall('GETRANGE', name, 0, START_BYTES - 1)
  if type(start) == 'string' then
    if #start < START_BYTES then return start ~= '' and start end
    local last_byte = HEAD_BYTES + unpack_bytes('<d', start, HEAD_BYTES - 7) * 16 - 1
    local is_whole = last_byte >= START_BYTES and last_byte < 1e9 and last_byte % 1 == 0
    local tail = is_whole and call('GETRANGE', name, floor(last_byte - 15), -1)
    if tail and #tail >= 16 then return start, tail end
  end
  return call('MGET', name)[1]
end

-- Returns the position after the list of abandoned turns, if there is one. Those that have passed are dropped.
local function read_abandoned(key, bytes, position)
  if #bytes < position + LIST_HEAD_BYTES - 1 then return position end
  local magic, count = unpack_bytes(LIST_HEAD, bytes, position)
  local first, after = position + LIST_HEAD_BYTES, position + LIST_HEAD_BYTES + count * ABANDONED_BYTES
  if magic ~= ABANDONED_MAGIC or not (count >= 0 and count % 1 == 0 and after <= #bytes + 1) then return position end
  while first < after and not (unpack_bytes('<d', bytes, first) > key.now) do first = first + ABANDONED_BYTES end
  if first < after then key.abandoned = substring(bytes, first, after - 1) end
  return after
end

local function read_trailer(key, bytes, position)
  if #bytes < position + TRAILER_BYTES - 1 then return end
  local magic, anchor, ends, strikes, remembered_for = unpack_bytes(TRAILER, bytes, position)
  if magic ~= TRAILER_MAGIC then return end
  position = read_abandoned(key, bytes, position + TRAILER_BYTES)
  if holds then holds.read(key, bytes, position) end
  if anchor ~= 0 then key.anchor_source = anchor == NAMED_PLAN_ANCHOR and anchor or REQUEST_ANCHOR end
  if ends > 0 and ends < CENTURY * 3 and is_sane(strikes) and remembered_for >= 0 and remembered_for < CENTURY then
    if ends + remembered_for > key.now then
      key.block = { ends = ends, strikes = floor(strikes), remembered_for = remembered_for }
    end
    -- Format 1 lets a block be repeated as a turn of no cost, which must not outlast it.
    if key.last_turn == ends and key.last_cost == 0 then key.last_turn = 0 end
  end
end

-- A value that is not ours counts as absent. It has a `tail` if only its start has been read.
local function decode(name, value, tail, command)
  local algorithm = command.algorithm
  if value and #value >= HEAD_BYTES then
    local magic, written, skew, last_turn, last_cost, count, period, size, kept_until, a, b = unpack_bytes(HEAD, value)
    local list_bytes = b * algorithm.entry_bytes
    local is_ours = magic == MAGIC and written > 0 and written < CENTURY * 2 and skew >= 0 and skew < CENTURY
      and last_turn >= 0 and last_turn < 1e30 and last_cost >= 0 and last_cost < 1e30
      and count > 0 and count < 1e30 and period > 0 and period < CENTURY
      and size >= -3 and size < 1e30 and a >= 0 and a < 1e30 and b >= 0 and b < 1e30
      and (list_bytes == 0 or b % 1 == 0 and (tail or list_bytes <= #value - HEAD_BYTES))
    if is_ours then
      -- If the server's clock has stepped back, the key's own runs on from where it stood.
      local step_back = written > server_now and written - server_now or 0
      -- The instances' clocks only differ. To take each difference for a step would speed the key's up.
      local clock = server_now
      if is_own_clock then clock, step_back = server_now + step_back, 0 end
      local key = {
        name = name, algorithm = algorithm, now = clock + skew + step_back, as_of = written + skew,
        skew = skew + step_back, last_turn = last_turn, last_cost = last_cost, kept_until = kept_until,
        count = count, period = period, size = size, a = a, b = b, dropped = 0, changed = step_back > 0,
        list = list_bytes > 0 and substring(value, HEAD_BYTES + 1, HEAD_BYTES + list_bytes) or '',
      }
      if tail then
        key.newest = unpack_bytes('<d', tail)
        read_trailer(key, tail, 17)
      elseif #value > HEAD_BYTES + list_bytes then
        read_trailer(key, value, HEAD_BYTES + list_bytes + 1)
      end
      if not algorithm.is_sound or algorithm.is_sound(key) then return key end
    end
  end
  return {
    name = name, algorithm = algorithm, now = server_now, as_of = server_now,
    skew = 0, last_turn = 0, last_cost = 0, kept_until = 0,
    count = command.count, period = command.period, size = command.size, a = 0, b = 0, dropped = 0, changed = value ~= false,
    list = '',
  }
end

-- Only a take or a raise moves a key to its command's numbers: as of when they came in force if the key was
-- written before, else now. A peek sees a copy under them. Returns the key to use, opened.
local function convert(key, is_open, command)
  if command.operation == PEEK then
    local original = key
    if is_open then original.algorithm.close(original) end
    key = {}
    for field, value in pairs(original) do key[field] = value end
    key.leases = nil
    if not is_open then original.algorithm.open(original) end
  end
  local since = key.now - command.age
  local time = since > key.as_of and since or key.now
  local reserved_for = max(time_blocked(key), key.last_turn - key.now)
  if key.algorithm.capacity and reserved_for > 0 and command.count * key.period < key.count * command.period then
    -- A bucket's slower rate applies from its last reserved turn on: see `after_reserved_time` in interface.rs.
    key.algorithm.open(key)
    local _, _, _, whole_in = key.algorithm.level(key, key.now, command)
    time = key.now + reserved_for
    if whole_in + 1000 < reserved_for then time = min(time, max(key.now, key.algorithm.turn(key, 0, command))) end
  end
  key.calendar = command.calendar
  key.algorithm.convert(key, time, command)
  key.count, key.period, key.size = command.count, command.period, command.size
  -- Abandoned turns are listed in the old numbers, so they stay charged.
  key.changed, key.abandoned = true, nil
  key.algorithm.open(key)
  return key
end

-- `old_bytes` is the length of the key's value, or 0 if that is not known.
local function store(key, index, old_bytes)
  local now, last_turn, last_cost, kept_until = key.now, key.last_turn, key.last_cost, key.kept_until
  local needed_until = key.algorithm.close(key)
  if not (needed_until > last_turn) then needed_until = last_turn end
  local list, block, abandoned = key.list, key.block, last_turn > now and key.abandoned
  if block or key.anchor_source or key.holds or abandoned then
    local lists, last_lapse = '', 0
    if key.holds then lists, last_lapse = holds.write(key) end
    if abandoned then lists = pack(LIST_HEAD, ABANDONED_MAGIC, #abandoned / ABANDONED_BYTES) .. abandoned .. lists end
    if block or key.anchor_source or lists ~= '' then
      block = block or { ends = 0, strikes = 0, remembered_for = 0 }
      needed_until = max(needed_until, block.ends + block.remembered_for, last_lapse)
      -- A request's anchor is stored as 1: see the trailer in docs/redis-format.md.
      local anchor = key.anchor_source == REQUEST_ANCHOR and 1 or key.anchor_source or 0
      list = list .. pack(TRAILER, TRAILER_MAGIC, anchor, block.ends, block.strikes, block.remembered_for) .. lists
    end
  end
  if needed_until <= now then
    lives[index] = nil
    return call('DEL', key.name)
  end
  if last_turn <= now then last_turn, last_cost = 0, 0 end
  if not (needed_until <= kept_until and old_bytes == HEAD_BYTES + #list) then
    local life = needed_until - now
    life = life < LINGER and 2 * life or life < CENTURY and life + LINGER or CENTURY
    kept_until, lives[index] = now + life, floor(life / 1000000 + SPARE_SECONDS)
  end
  local value = pack(HEAD, MAGIC, now - key.skew, key.skew, last_turn, last_cost,
    key.count, key.period, key.size, kept_until, key.a, key.b)
  values[index], lives[index] = list ~= '' and value .. list or value, lives[index] or 0
end

