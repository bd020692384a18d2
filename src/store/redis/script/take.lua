-- Taking and peeking. A row is one request at several rules: a key and an order for each.
--
-- Of an order, `max_wait` is how long the request may wait, and `room` how many may join the key's
-- queue in this batch. Of those who wait for slots, the first `listed` are written down. `prefetch`
-- is how many more tokens to take, if there are any, and `holder` is a lease's number. An order has a
-- `lease` only if its rule settles.
local row_keys, row_orders = {}, {}
local replies, reply_count = {}, 0
-- By key: how many have joined its queue in this batch, and whether it has been prefetched from.
local joined, has_prefetched = {}, {}

-- What follows `extra` is the key's level: remaining, used, grows in, and whole in.
local function reply(verdict, times, wait, turn, expires, extra, remaining, used, grows_in, whole_in)
  reply_count = reply_count + 1
  replies[reply_count] = pack('<BHdddddddd', verdict, times, wait, turn, expires, extra, remaining, used, grows_in, whole_in)
end

-- Follows the reply for a rule that settles. `entry` is that of the hold that was taken, if one was.
local function reply_holds(key, order, wait, entry)
  reply_count = reply_count + 1
  replies[reply_count] = pack('<ddd', holds.total(key), holds.certain_wait(key, order, wait), entry or 0)
end

local function find_wait(key, order)
  local turn = key.algorithm.turn(key, order.cost, order)
  if turn < key.last_turn then turn = key.last_turn end
  if key.block and turn < key.block.ends then turn = key.block.ends end
  if order.share then turn = max(turn, key.now + fairness.wait(key, order)) end
  return turn > key.now and turn - key.now or 0
end

local function is_refused(key, order, wait)
  return wait > 0 and (wait > order.max_wait or (joined[key] or 0) >= order.room)
end

-- `struck` is the index of the key that this very request has had blocked, if any.
local function peek(length, times, struck)
  for index = 1, length do
    local key, order = row_keys[index], row_orders[index]
    local wait = find_wait(key, order)
    local verdict = index == struck and STRUCK or is_refused(key, order, wait) and REFUSED or ALLOWED
    reply(verdict, times, wait, 0, 0, time_blocked(key), key.algorithm.level(key, key.now, order))
    if order.lease then reply_holds(key, order, wait) end
  end
end

-- Blocks a key that is refused under a rule with `block_for`. Says whether it did.
local function strike(key, order, wait)
  local schedule = order.schedule
  -- Where room in the queue was kept for other takes, the request may yet be sent again and get it.
  if not schedule or time_blocked(key) > 0 or (wait <= order.max_wait and not schedule.is_room_certain) then
    return false
  end
  if order.lease and holds.total(key) > 0 and holds.wait_without(key, order) <= (wait > order.max_wait and order.max_wait or 0) then
    return false
  end
  local strikes = min(#schedule, 1 + (key.block and key.block.strikes or 0))
  local remembered_for = #schedule > 1 and schedule.memory or 0
  key.block, key.changed = { ends = key.now + schedule[strikes], strikes = strikes, remembered_for = remembered_for }, true
  return true
end

local function pass(key, order, times)
  local algorithm, now, prefetched = key.algorithm, key.now, 0
  if order.share then fairness.take(key, order) end
  local expires = algorithm.take(key, now, order.cost * times, order.holder)
  if order.prefetch > 0 and not has_prefetched[key] then
    prefetched, has_prefetched[key] = min(order.prefetch, (algorithm.level(key, now, order))), true
    algorithm.take(key, now, prefetched)
  end
  key.changed = true
  reply(PASSED, times, 0, now, expires, prefetched, algorithm.level(key, now, order))
  if order.lease then reply_holds(key, order, 0, holds.add(key, order, expires, order.cost * times)) end
end

-- No turn is reserved that holds have pushed out by over a minute (see MAX_DELAY_BY_HOLDS in check.rs),
-- or whose window is not known.
local function must_ask_again(key, order, wait)
  local last_edge = order.calendar and order.calendar[#order.calendar]
  return last_edge and key.now + wait - key.skew >= last_edge
    or order.lease and wait - holds.certain_wait(key, order, wait) > 60000000
end

local function queue(key, order, wait)
  local algorithm, turn, expires, extra, entry = key.algorithm, key.now + wait, 0, 0, nil
  if must_ask_again(key, order, wait) then
    reply(QUEUED, 1, wait, 0, 0, 0, algorithm.level(key, key.now, order))
    return order.lease and reply_holds(key, order, wait)
  end
  joined[key] = (joined[key] or 0) + 1
  if not algorithm.is_leased then
    local drained = 0
    if key.block and turn == key.block.ends and algorithm.capacity then
      -- The bucket fills during the block. Left so, it would let its waiters go in a clump.
      drained = max(0, algorithm.level(key, turn, order) - (order.pays_later and 1 or order.cost))
      algorithm.take(key, turn, drained)
    end
    expires, extra = algorithm.take(key, turn, order.cost), key.last_turn
    if order.lease then entry = holds.add(key, order, expires, order.cost) end
    -- A bucket's booking has no expiry, so it carries the drained tokens there, for `give_back`.
    expires = expires + drained
    key.last_turn, key.last_cost = turn, order.cost + (turn == key.last_turn and key.last_cost or 0)
    key.changed = true
  elseif joined[key] <= order.listed then
    algorithm.take(key, turn, order.cost, order.holder)
    key.changed, extra = true, 1
  end
  reply(QUEUED, 1, wait, turn, expires, extra, algorithm.level(key, turn, order))
  if order.lease then reply_holds(key, order, 0, entry) end
end

-- How many of `times` equal requests pass together, given that one does.
local function passing_together(length, times)
  for index = 1, length do
    local key, order = row_keys[index], row_orders[index]
    if order.share then return 1 end
    if order.cost > 0 then times = min(times, floor(key.algorithm.level(key, key.now, order) / order.cost)) end
  end
  return max(times, 1)
end

-- Takes `times` equal requests through the row, each up to the first rule that makes it wait. It
-- checks all of those rules before it charges any.
local function take(length, times)
  while times > 0 do
    local last, wait = 0, 0
    while last < length and wait == 0 do
      last = last + 1
      wait = find_wait(row_keys[last], row_orders[last])
    end
    if wait == 0 then
      local together = times > 1 and passing_together(length, times) or 1
      for index = 1, length do pass(row_keys[index], row_orders[index], together) end
      times = times - together
    elseif is_refused(row_keys[last], row_orders[last], wait) then
      if not strike(row_keys[last], row_orders[last], wait) then
        -- This refusal changes nothing, so the rest would be refused alike.
        return peek(length, times)
      end
      peek(length, 1, last)
      times = times - 1
    else
      for index = 1, last - 1 do pass(row_keys[index], row_orders[index], 1) end
      queue(row_keys[last], row_orders[last], wait)
      times = times - 1
    end
  end
end

local OPERATIONS = { take, peek }

