-- What follows a take, or needs none. Each has one key, and says whether it was accepted. It may come from an
-- older policy, so it leaves the key's numbers as they are.
--
-- Of an order, `turn` and `expires` are what was charged, `previous_turn` is the turn that was
-- reserved before that one, and `actual` is the true cost.
--
-- `find_charge` returns the epoch that the charge is in now, or nil if it is gone. It also ends its hold.
local function find_charge(key, order)
  local booked = key.algorithm.capacity and 0 or order.expires
  if order.lease and order.cost > 0 then return holds.remove(key, order, booked) end
  return booked
end

local function give_back(key, order)
  if key.algorithm.is_leased then
    key.algorithm.release(key, order.holder)
    return true
  end
  local epoch, amount = find_charge(key, order), order.cost
  if key.last_turn > key.now then
    -- Two requests must never share a turn, so only the newest goes back.
    if order.turn ~= key.last_turn then return false end
    if key.last_cost > order.cost then
      key.last_cost = key.last_cost - order.cost
    else
      key.last_turn = order.previous_turn < order.turn and order.previous_turn or 0
    end
    if key.algorithm.capacity then
      -- A turn keeps its time under a slower rate, so that time is what goes back.
      amount = (amount + order.expires) * min(1, (order.period / order.count) / (key.period / key.count))
    end
  end
  if epoch then key.algorithm.refund(key, order.turn, epoch, amount) end
  key.changed = true
  return true
end

local function settle(key, order)
  local algorithm, surplus, epoch = key.algorithm, order.cost - order.actual, find_charge(key, order)
  if surplus < 0 then
    algorithm.take(key, key.now, -surplus)
  elseif epoch then
    if key.last_turn > key.now and algorithm.capacity then
      -- At the last turn a bucket must have room for those who take it, or the next would join them.
      local room = algorithm.capacity(key, order) - algorithm.level(key, key.last_turn, order) - key.last_cost
      surplus = max(0, min(surplus, room))
    end
    algorithm.refund(key, order.turn, epoch, surplus)
  end
  key.changed = true
  return true
end

-- Says whether there was anything to forget.
local function reset(key)
  local was_found = key.block ~= nil or key.algorithm.close(key) > key.now
  key.block, key.changed = nil, true
  if not key.algorithm.is_leased then key.a, key.b, key.list = 0, 0, '' end
  if key.holds then holds.reset(key) end
  key.algorithm.open(key)
  return was_found
end

local function block(key, order)
  local old = key.block or { ends = 0, strikes = 0, remembered_for = 0 }
  key.block = { ends = max(old.ends, key.now + order.time), strikes = old.strikes, remembered_for = old.remembered_for }
  key.changed = true
  return true
end

local function renew(key, order)
  if order.lease then return holds.renew(key, order) end
  return key.algorithm.renew(key, order.holder, order.cost, order.has_slots == 1)
end

local ENDINGS = { [GIVE_BACK] = give_back, [SETTLE] = settle, [RESET] = reset, [RENEW] = renew, [BLOCK] = block }
for operation, run in pairs(ENDINGS) do
  OPERATIONS[operation] = function()
    local is_accepted, extra = run(row_keys[1], row_orders[1])
    reply(is_accepted and PASSED or REFUSED, 1, 0, 0, 0, extra or 0, 0, 0, 0, 0)
  end
end

