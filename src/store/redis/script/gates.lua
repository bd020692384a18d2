-- Every operation on every algorithm. A key is decoded once and written at most once, however many
-- instructions name it.

-- Only a take moves a key to its numbers. A look sees a copy under them, and whatever ends an
-- earlier grant may come from an older policy and leaves the key's as they are.
local function key_for(index, limit, operation)
  local key, needs_opening = keys[index], false
  if not key then
    local value = values[index]
    key = value and decode(value, ALGORITHMS[limit.algorithm])
    if not key then
      key = empty_key(limit)
      key.changed = value ~= false
    end
    keys[index], needs_opening = key, true
  end
  if operation <= PEEK and (key.count ~= limit.count or key.period ~= limit.period or key.size ~= limit.size) then
    if operation == PEEK then
      local original = key
      key = copy(original, not needs_opening)
      if needs_opening then original.algorithm.open(original) end
    end
    convert(key, limit)
    needs_opening = true
  end
  if needs_opening then key.algorithm.open(key) end
  return key
end

local function reply(verdict, times, wait, remaining, grows_in, turn, expires, extra)
  replies[#replies + 1] = pack('<BHdddddd', verdict, times, wait, remaining, grows_in, turn, expires, extra)
end

-- A gate is one request at one limit. For TAKE and PEEK, `x` is how long it may wait, `y` how many
-- may join its key's queue, and `z` its lease's holder, or else how many tokens to take ahead.
local row = {}

local function find_turn(gate)
  local key = gate.key
  local turn = key.algorithm.turn(key, gate.cost, gate.limit)
  if turn < key.last_turn then turn = key.last_turn end
  gate.wait = turn > key.now and turn - key.now or 0
end

local function is_refused(gate)
  return gate.wait > 0 and (gate.wait > gate.x or gate.key.queued >= gate.y)
end

local function tell_outlooks(length, times)
  for index = 1, length do
    local gate = row[index]
    find_turn(gate)
    local remaining, grows_in = gate.key.algorithm.level(gate.key, gate.key.now, gate.limit)
    reply(is_refused(gate) and REFUSED or ALLOWED, times, gate.wait, remaining, grows_in, 0, 0, 0)
  end
end

local function charge(gate, times)
  local key, extra = gate.key, 0
  local algorithm, turn = key.algorithm, key.now + gate.wait
  local expires = algorithm.take(key, turn, gate.cost * times, gate.z)
  if gate.wait > 0 then
    extra, key.queued = key.last_turn, key.queued + 1
    if not algorithm.is_leased then
      key.last_turn, key.last_cost = turn, gate.cost + (turn == key.last_turn and key.last_cost or 0)
    end
  elseif gate.z > 0 and algorithm == bucket and not key.has_prefetched then
    extra, key.has_prefetched = min(gate.z, (algorithm.level(key, turn, gate.limit))), true
    algorithm.take(key, turn, extra)
  end
  key.changed = true
  local remaining, grows_in = algorithm.level(key, turn, gate.limit)
  reply(gate.wait > 0 and HELD or PASSED, times, gate.wait, remaining, grows_in, turn, expires, extra)
end

-- How many of `times` equal requests pass together, given that one does.
local function passing_together(length, times)
  for index = 1, length do
    local gate = row[index]
    if gate.cost > 0 then
      times = min(times, floor(gate.key.algorithm.level(gate.key, gate.key.now, gate.limit) / gate.cost))
    end
  end
  return max(times, 1)
end

-- Takes `times` equal requests through the row, each up to the first gate that makes it wait.
local function take(length, times)
  while times > 0 do
    local last = 0
    repeat
      last = last + 1
      find_turn(row[last])
    until last == length or row[last].wait > 0
    -- A refusal changes nothing, so the rest would be refused alike.
    if is_refused(row[last]) then return tell_outlooks(length, times) end
    local together = times > 1 and row[last].wait == 0 and passing_together(length, times) or 1
    for index = 1, last do charge(row[index], together) end
    times = times - together
  end
end

-- For GIVE_BACK and SETTLE, `x` and `y` are the turn and expiry that were charged. `z` is the turn
-- reserved before that one, a lease's holder, or the true cost.
local function give_back(gate)
  local key = gate.key
  if key.algorithm.is_leased then return slots.release(key, gate.z) end
  if key.last_turn > key.now then
    -- Two requests must never share a turn, so only the newest goes back.
    if gate.x ~= key.last_turn then return end
    if key.last_cost > gate.cost then
      key.last_cost = key.last_cost - gate.cost
    else
      key.last_turn = gate.z < gate.x and gate.z or 0
    end
  end
  key.algorithm.refund(key, gate.x, gate.y, gate.cost)
  key.changed = true
end

local function settle(gate)
  local key, excess = gate.key, gate.z - gate.cost
  if excess > 0 then
    key.algorithm.take(key, key.now, excess)
  elseif key.last_turn > key.now and key.algorithm ~= window then
    -- At the last turn the bucket must have room for those who take it, or the next would join them.
    local capacity = key.algorithm == warm_up and 1 or key.size + (gate.limit.pays_later and 1 or 0)
    local room = capacity - key.algorithm.level(key, key.last_turn, gate.limit) - key.last_cost
    key.algorithm.refund(key, gate.x, gate.y, max(0, min(-excess, room)))
  else
    key.algorithm.refund(key, gate.x, gate.y, -excess)
  end
  key.changed = true
end

local function reset(key)
  if not key.algorithm.is_leased then
    key.a, key.b, key.list, key.changed = 0, 0, '', true
    key.algorithm.open(key)
  end
end

local function renew(gate)
  local lease = slots.renew(gate.key, gate.z)
  reply(not lease and REFUSED or lease.granted == 1 and PASSED or HELD, 1, 0, 0, 0, 0, 0, 0)
end

local filled = 0

-- Adds a gate to the row, and runs the operation once the row has its `length`.
local function visit(operation, times, length, index, limit, cost, x, y, z)
  filled = filled + 1
  local gate = row[filled] or {}
  row[filled] = gate
  gate.key, gate.limit, gate.cost, gate.x, gate.y, gate.z = key_for(index, limit, operation), limit, cost, x, y, z
  if filled < length then return end
  filled = 0
  if operation == TAKE then take(length, times)
  elseif operation == PEEK then tell_outlooks(length, times)
  elseif operation == GIVE_BACK then give_back(gate)
  elseif operation == SETTLE then settle(gate)
  elseif operation == RESET then reset(gate.key)
  elseif operation == RENEW then renew(gate)
  end
end

local function store_all()
  for index = 1, #KEYS do
    local key = keys[index]
    if key and key.changed then store(index, key) end
  end
end

return visit, store_all
