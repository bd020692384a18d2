-- Runs the items that the fast path has left. If there are long logs among the keys, ARGV[3] has an L for
-- each of them.
local commands, position = {}, 1
while position < #command_bytes do
  local ends_call, algorithm, pays_later, _, count, period, size, cost, _, operation, is_fair, extras, age,
    first, second, third, fourth, fifth, sixth = unpack_bytes('<BBBBddddc48BBBddddddd', command_bytes, position)
  local command = {
    operation = operation, ends_call = ends_call == 1, algorithm = ALGORITHMS[algorithm], pays_later = pays_later == 1,
    count = count, period = period, size = size, age = age, cost = cost,
  }
  commands[position], position = command, position + COMMAND_BYTES
  if operation <= PEEK then
    command.max_wait, command.room, command.prefetch, command.holder = first, second, fourth, fifth
    command[algorithm == SLOTS and 'max_held' or 'max_abandoned'] = third
  elseif operation <= SETTLE then
    command.turn, command.expires, command.holder, command.entry = first, second, third, fourth
    if operation == SETTLE then command.actual = fifth else command.previous_turn, command.previous_cost = fifth, sixth end
  elseif operation == BLOCK then
    command.time = first
  elseif operation == RENEW_HOLDS then
    command.holder = first
  elseif operation == REPORT_SLOTS then
    command.holder, command.change, command.held, command.requested, command.waiters = first, second, third, fourth, {}
  elseif operation == CHARGE then
    command.amount, command.expires_in = first, second
  end
  -- Few commands have extras: the lease of their holds, a calendar, and what a strike, a fair share or a report needs.
  if extras > 0 then
    local numbers = { unpack_bytes('<' .. string.rep('d', extras), command_bytes, position) }
    position = position + 8 * extras
    local lease, anchor, phase, edges = numbers[1], numbers[2], numbers[3], floor(numbers[4])
    local rest = 5 + edges
    if lease > 0 then command.lease = lease end
    if anchor + phase + edges > 0 then command.calendar = { anchor = anchor, phase = phase, unpack(numbers, 5, rest - 1) } end
    -- Nothing has been written yet, so the batch can be sent again with the edges of the server's date.
    if edges > 0 and (server_now < numbers[5] or server_now >= numbers[rest - 1]) then
      return redis.error_reply('WRONGDATE ' .. string.format('%.0f', server_now))
    end
    if is_fair == 1 then
      command.share = { weight = numbers[rest], tenant = numbers[rest + 1], new_tenants = numbers[rest + 2] }
    elseif operation == REPORT_SLOTS then
      command.waiters = { unpack(numbers, rest, extras) }
    elseif extras >= rest then
      command.schedule = { is_room_certain = numbers[rest] == 1, memory = numbers[rest + 1], unpack(numbers, rest + 2, extras) }
    end
  end
end

-- MGET reads a key of another type as absent, where GET would fail the whole batch.
local tails, kinds = {}, ARGV[3]
if kinds and string.find(kinds, 'L') then
  values = {}
  for index, name in ipairs(KEYS) do
    if substring(kinds, index, index) == 'L' then
      values[index], tails[index] = read_log(name)
    else
      values[index] = call('MGET', name)[1]
    end
  end
elseif not values then
  values = call('MGET', unpack(KEYS))
end

local keys, length = {}, 0
for position = next_item, #items, ITEM_BYTES do
  local index, offset, times = unpack_bytes(ITEM, items, position)
  local key, command = keys[index], commands[offset]
  local is_open = key ~= nil
  if not is_open then
    key = decode(KEYS[index], values[index], tails[index], command)
    keys[index] = key
  end
  local has_other_numbers = key.count ~= command.count or key.period ~= command.period or key.size ~= command.size
  if command.calendar or key.calendar then
    key.calendar = command.calendar
    has_other_numbers = has_other_numbers or key.algorithm.has_other_anchor(key, command)
  end
  if has_other_numbers and (command.operation <= PEEK or command.operation == RAISE) then
    key = convert(key, is_open, command)
  elseif not is_open then
    key.algorithm.open(key)
  end
  length = length + 1
  call_keys[length], call_commands[length] = key, command
  if command.ends_call then
    OPERATIONS[command.operation](length, times)
    length = 0
  end
end

for index, key in pairs(keys) do
  -- The length of a value that was read in part is not known, so it is never written in place.
  if key.changed then store(key, index, not tails[index] and values[index] and #values[index] or 0) end
end
if fairness then fairness.store_all() end
