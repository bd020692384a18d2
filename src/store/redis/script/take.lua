-- Taking and peeking. A call is one request at several rules: a key and a command for each. `Terms` in
-- remote/command.rs explains a command's fields. It has a `lease` only if its rule settles.
local OF_HOLDS, OF_QUEUE = 100, 101
local call_keys, call_commands = {}, {}
-- By key: how many have joined its queue in this batch, and whether it has been prefetched from.
local joined, has_prefetched = {}, {}

-- `extra` is the tokens prefetched in a pass, or else the time that the key is blocked for. What follows it is
-- the key's level: remaining, used, grows in, and whole in.
local function reply(verdict, times, wait, turn, expires, extra, remaining, used, grows_in, whole_in)
  reply_count = reply_count + 1
  replies[reply_count] = pack(RECORD, verdict, times, wait, turn, expires, extra, remaining, used, grows_in, whole_in)
end

-- Follows the reply for a rule that settles. `entry` is that of the hold that was taken, if one was.
local function reply_holds(key, command, wait, entry)
  reply_count = reply_count + 1
  replies[reply_count] = pack('<Bddd', OF_HOLDS, holds.total(key), holds.certain_wait(key, command, wait), entry or 0)
end

local function find_wait(key, command)
  local turn = key.algorithm.turn(key, command.cost, command)
  if turn < key.last_turn then turn = key.last_turn end
  if key.block and turn < key.block.ends then turn = key.block.ends end
  if command.share then turn = max(turn, key.now + fairness.wait(key, command)) end
  return turn > key.now and turn - key.now or 0
end

local function verdict_on(key, command, wait)
  if wait == 0 then return ALLOWED end
  if wait > command.max_wait or key.abandoned and #key.abandoned >= command.max_abandoned * ABANDONED_BYTES then
    return REFUSED
  end
  return (joined[key] or 0) >= command.room and NO_ROOM or ALLOWED
end

-- `struck` is the index of the key that this very request has had blocked, if any.
local function peek(length, times, struck)
  for index = 1, length do
    local key, command = call_keys[index], call_commands[index]
    local wait = find_wait(key, command)
    local verdict = index == struck and STRUCK or verdict_on(key, command, wait)
    reply(verdict, times, wait, 0, 0, time_blocked(key), key.algorithm.level(key, key.now, command))
    if command.lease then reply_holds(key, command, wait) end
  end
end

-- Blocks a key that is refused under a rule with `block_for`. Says whether it did.
local function strike(key, command, wait)
  local schedule = command.schedule
  -- Where room in the queue was kept for other takes, the request may yet be sent again and get it.
  if not schedule or time_blocked(key) > 0 or (wait <= command.max_wait and not schedule.is_room_certain) then
    return false
  end
  if command.lease and holds.total(key) > 0 and holds.wait_without(key, command) <= (wait > command.max_wait and command.max_wait or 0) then
    return false
  end
  -- To be over `max_held` is no strike.
  if key.algorithm.is_leased and key.algorithm.turn(key, command.cost) == key.now then
    return false
  end
  add_strike(key, schedule)
  return true
end

local function pass(key, command, times)
  local algorithm, now, prefetched = key.algorithm, key.now, 0
  if command.share then fairness.take(key, command) end
  local expires = algorithm.take(key, now, command.cost * times, command.holder)
  if command.prefetch > 0 and not has_prefetched[key] then
    prefetched, has_prefetched[key] = min(command.prefetch, (algorithm.level(key, now, command))), true
    algorithm.take(key, now, prefetched)
  end
  key.changed = true
  reply(PASSED, times, 0, now, expires, prefetched, algorithm.level(key, now, command))
  if command.lease then reply_holds(key, command, 0, holds.add(key, command, expires, command.cost * times)) end
end

-- No turn is reserved that holds have pushed out by over a minute (see MAX_DELAY_BY_HOLDS in check.rs),
-- or whose window is not known.
local function must_ask_again(key, command, wait)
  local last_edge = command.calendar and command.calendar[#command.calendar]
  return last_edge and key.now + wait - key.skew >= last_edge
    or command.lease and wait - holds.certain_wait(key, command, wait) > 60000000
end

local function queue(key, command, wait)
  local algorithm, turn = key.algorithm, key.now + wait
  if must_ask_again(key, command, wait) then
    reply(QUEUED, 1, wait, 0, 0, 0, algorithm.level(key, key.now, command))
    return command.lease and reply_holds(key, command, wait)
  end
  joined[key] = (joined[key] or 0) + 1
  -- A waiter for slots is listed by its instance's next report.
  if algorithm.is_leased then return reply(QUEUED, 1, wait, turn, 0, 0, algorithm.level(key)) end
  local drained = 0
  if key.block and turn == key.block.ends and algorithm.capacity then
    -- The bucket fills during the block. Left so, it would let its waiters go in a clump.
    drained = max(0, algorithm.level(key, turn, command) - (command.pays_later and 1 or command.cost))
    algorithm.take(key, turn, drained)
  end
  local expires = algorithm.take(key, turn, command.cost)
  local entry = command.lease and holds.add(key, command, expires, command.cost)
  -- A bucket's booking has no expiry, so it carries the drained tokens there, for `give_back`.
  reply(QUEUED, 1, wait, turn, expires + drained, 0, algorithm.level(key, turn, command))
  reply_count = reply_count + 1
  replies[reply_count] = pack('<Bdd', OF_QUEUE, key.last_turn, key.last_cost)
  if command.lease then reply_holds(key, command, 0, entry) end
  key.last_turn, key.last_cost = turn, command.cost + (turn == key.last_turn and key.last_cost or 0)
  key.changed = true
end

-- How many of `times` equal requests pass together, given that one does.
local function passing_together(length, times)
  for index = 1, length do
    local key, command = call_keys[index], call_commands[index]
    if command.share or key.algorithm.is_leased and command.max_held < key.count then return 1 end
    if command.cost > 0 then times = min(times, floor(key.algorithm.level(key, key.now, command) / command.cost)) end
  end
  return max(times, 1)
end

-- Takes `times` equal requests through the call's rules, each up to the first rule that makes it wait. It
-- checks all of those rules before it charges any.
local function take(length, times)
  while times > 0 do
    local last, wait = 0, 0
    while last < length and wait == 0 do
      last = last + 1
      wait = find_wait(call_keys[last], call_commands[last])
    end
    if wait == 0 then
      local together = times > 1 and passing_together(length, times) or 1
      for index = 1, length do pass(call_keys[index], call_commands[index], together) end
      times = times - together
    elseif verdict_on(call_keys[last], call_commands[last], wait) ~= ALLOWED then
      if not strike(call_keys[last], call_commands[last], wait) then
        -- This refusal changes nothing, so the rest would be refused alike.
        return peek(length, times)
      end
      peek(length, 1, last)
      times = times - 1
    else
      for index = 1, last - 1 do pass(call_keys[index], call_commands[index], 1) end
      queue(call_keys[last], call_commands[last], wait)
      times = times - 1
    end
  end
end

local OPERATIONS = { take, peek }

