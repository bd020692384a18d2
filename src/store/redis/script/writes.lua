-- Every command but a take or a peek. Each has one key, and says whether it found what it was meant for.
-- All but a raise may come from an older policy, so they leave the key's numbers as they are. `Action` in
-- remote/command.rs explains the fields.

-- Past this many, an abandoned turn simply stays charged.
local MAX_ABANDONED = 1024

-- Returns the epoch that the command's charge is in now, or nil if it is gone. It also ends its hold.
local function find_charge(key, command)
  local booked = key.algorithm.capacity and 0 or command.expires
  if command.lease and command.cost > 0 then return holds.remove(key, command, booked) end
  return booked
end

-- Lists a turn that cannot go back while a later one is reserved. A turn is known by its time, and by the
-- cost of all who had reserved that time when it was taken. The list is in that order.
local function abandon(key, turn, turn_cost, entry)
  local list = key.abandoned or ''
  local low, high = 0, floor(#list / ABANDONED_BYTES)
  if high >= MAX_ABANDONED then return false end
  while low < high do
    local middle = floor((low + high) / 2)
    local other, other_cost = unpack_bytes('<dd', list, middle * ABANDONED_BYTES + 1)
    if other < turn or other == turn and other_cost < turn_cost then low = middle + 1 else high = middle end
  end
  key.abandoned = substring(list, 1, low * ABANDONED_BYTES) .. entry .. substring(list, low * ABANDONED_BYTES + 1)
  return true
end

-- Takes back the abandoned turns that have become the newest.
local function unwind(key)
  local list = key.abandoned
  local length = #list
  while length > 0 do
    local turn, turn_cost, previous_turn, previous_cost, epoch, amount = unpack_bytes(ABANDONED, list, length - ABANDONED_BYTES + 1)
    local is_sound = is_sane(previous_turn) and previous_turn <= turn and is_sane(previous_cost) and is_sane(amount)
    if turn ~= key.last_turn or turn_cost < key.last_cost or not is_sound then break end
    key.algorithm.refund(key, turn, epoch, amount)
    key.last_turn, key.last_cost, length = previous_turn, previous_cost, length - ABANDONED_BYTES
  end
  key.abandoned = length > 0 and substring(list, 1, length) or nil
end

local function give_back(key, command)
  local epoch, amount, turn = find_charge(key, command), command.cost, command.turn
  if not epoch then epoch, amount = 0, 0 end
  if key.last_turn <= key.now then
    key.algorithm.refund(key, turn, epoch, amount)
    key.changed = true
    return true
  end
  -- Two requests must never share a turn, so only the newest goes back.
  if turn <= key.now or turn > key.last_turn then return false end
  if key.algorithm.capacity and amount > 0 then
    -- A turn keeps its time under a slower rate, so that time is what goes back.
    amount = (amount + command.expires) * min(1, (command.period / command.count) / (key.period / key.count))
  end
  local previous_turn, previous_cost = command.previous_turn, command.previous_cost
  local turn_cost = command.cost + (previous_turn == turn and previous_cost or 0)
  if turn == key.last_turn and turn_cost >= key.last_cost then
    key.algorithm.refund(key, turn, epoch, amount)
    key.last_turn, key.last_cost = previous_turn, previous_cost
    if key.abandoned then unwind(key) end
  elseif not abandon(key, turn, turn_cost, pack(ABANDONED, turn, turn_cost, previous_turn, previous_cost, epoch, amount)) then
    return false
  end
  key.changed = true
  return true
end

local function settle(key, command)
  local algorithm, surplus, epoch = key.algorithm, command.cost - command.actual, find_charge(key, command)
  if surplus < 0 then
    algorithm.take(key, key.now, -surplus)
  elseif epoch then
    if key.last_turn > key.now and algorithm.capacity then
      -- At the last turn a bucket must have room for those who take it, or the next would join them.
      local room = algorithm.capacity(key, command) - algorithm.level(key, key.last_turn, command) - key.last_cost
      surplus = max(0, min(surplus, room))
    end
    algorithm.refund(key, command.turn, epoch, surplus)
  end
  key.changed = true
  return true
end

-- Says whether there was anything to forget.
local function reset(key)
  local was_found = key.block ~= nil or key.algorithm.close(key) > key.now
  key.block, key.abandoned, key.changed = nil, nil, true
  if not key.algorithm.is_leased then key.a, key.b, key.list = 0, 0, '' end
  if key.holds then holds.reset(key) end
  key.algorithm.open(key)
  return was_found
end

-- A strike from an outage may be sent twice, and finds the key blocked the second time.
local function block(key, command)
  if command.schedule and time_blocked(key) == 0 then
    add_strike(key, command.schedule, command.time)
    return true
  end
  local old = key.block or { ends = 0, strikes = 0, remembered_for = 0 }
  key.block = { ends = max(old.ends, key.now + command.time), strikes = old.strikes, remembered_for = old.remembered_for }
  key.changed = true
  return true
end

local function unblock(key)
  local was_blocked = time_blocked(key) > 0
  if key.block then
    key.block, key.changed = nil, true
    key.algorithm.open(key)
  end
  return was_blocked
end

local function raise(key, command)
  local _, used = key.algorithm.level(key, key.now, command)
  local missing = command.cost - max(0, used - (command.lease and holds.total(key) or 0))
  if missing > 0 then
    key.algorithm.take(key, key.now, missing)
    key.changed = true
  end
  return true
end

local function renew_holds(key, command)
  return holds.renew(key, command)
end

local function report_slots(key, command)
  return key.algorithm.report(key, command)
end

local function charge(key, command)
  local algorithm, amount = key.algorithm, command.amount
  if not algorithm.capacity then
    algorithm.charge(key, key.now + command.expires_in, amount)
  elseif amount > 0 then
    algorithm.take(key, key.now, amount)
  else
    algorithm.refund(key, key.now, 0, -amount)
  end
  key.changed = true
  return true
end

local WRITES = {
  [GIVE_BACK] = give_back, [SETTLE] = settle, [RESET] = reset, [BLOCK] = block, [RENEW_HOLDS] = renew_holds,
  [REPORT_SLOTS] = report_slots, [CHARGE] = charge, [UNBLOCK] = unblock, [RAISE] = raise,
}
local function write()
  local key, command = call_keys[1], call_commands[1]
  local was_found, granted = WRITES[command.operation](key, command)
  reply(was_found and PASSED or REFUSED, 1, 0, 0, granted or 0, 0, 0, key.used or 0, 0, 0)
end
for operation in pairs(WRITES) do OPERATIONS[operation] = write end

