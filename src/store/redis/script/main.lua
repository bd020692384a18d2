-- Runs a batch. ARGV[1] holds the orders, and ARGV[2] the steps: each an order at a key. If there
-- are long logs among the keys, ARGV[3] has an L for each of them.
local KEYS, order_bytes, steps, kinds = KEYS, ARGV[1], ARGV[2], ARGV[3]

local orders, position = {}, 1
while position < #order_bytes do
  local operation, ends_row, algorithm, pays_later, is_fair, extras, count, period, size, age, cost, first, second, third, fourth, fifth =
    unpack_bytes('<BBBBBBdddddddddd', order_bytes, position)
  position = position + 86
  local order = {
    operation = operation, ends_row = ends_row == 1, algorithm = ALGORITHMS[algorithm], pays_later = pays_later == 1,
    count = count, period = period, size = size, age = age, cost = cost,
  }
  -- Few orders have extras: the lease of their holds, a calendar, and what a strike or a fair share needs.
  if extras > 0 then
    local numbers = { unpack_bytes('<' .. string.rep('d', extras), order_bytes, position) }
    position = position + 8 * extras
    local lease, anchor, phase, edges = numbers[1], numbers[2], numbers[3], numbers[4]
    local rest = 5 + edges
    if lease > 0 then order.lease = lease end
    if anchor + phase + edges > 0 then order.calendar = { anchor = anchor, phase = phase, unpack(numbers, 5, rest - 1) } end
    -- Nothing has been written yet, so the batch can be sent again with the edges of the server's date.
    if edges > 0 and (server_now < numbers[5] or server_now >= numbers[rest - 1]) then
      return redis.error_reply('WRONGDATE ' .. string.format('%.0f', server_now))
    end
    if is_fair == 1 then
      order.share = { weight = numbers[rest], tenant = numbers[rest + 1], strangers = numbers[rest + 2] }
    elseif extras >= rest then
      order.schedule = { is_room_certain = numbers[rest] == 1, memory = numbers[rest + 1], unpack(numbers, rest + 2, extras) }
    end
  end
  if operation <= PEEK then
    order.max_wait, order.room, order.listed, order.prefetch, order.holder = first, second, third, fourth, fifth
  elseif operation == GIVE_BACK then
    order.turn, order.expires, order.previous_turn, order.holder, order.entry = first, second, third, fourth, fifth
  elseif operation == SETTLE then
    order.turn, order.expires, order.actual, order.holder, order.entry = first, second, third, fourth, fifth
  elseif operation == RENEW then
    order.holder, order.has_slots = first, second
  elseif operation == BLOCK then
    order.time = first
  end
  orders[#orders + 1] = order
end

-- MGET reads a key of another type as absent, where GET would fail the whole batch.
local tails = {}
if kinds and string.find(kinds, 'L') then
  for index, name in ipairs(KEYS) do
    if substring(kinds, index, index) == 'L' then
      values[index], tails[index] = read_log(name)
    else
      values[index] = call('MGET', name)[1]
    end
  end
else
  values = call('MGET', unpack(KEYS))
end

local keys, length = {}, 0
for position = 1, #steps, 6 do
  local index, order_index, times = unpack_bytes('<HHH', steps, position)
  local key, order = keys[index], orders[order_index]
  local is_open = key ~= nil
  if not is_open then
    key = decode(KEYS[index], values[index], tails[index], order)
    keys[index] = key
  end
  local has_other_numbers = key.count ~= order.count or key.period ~= order.period or key.size ~= order.size
  if order.calendar or key.calendar then
    key.calendar = order.calendar
    has_other_numbers = has_other_numbers or key.algorithm.has_other_anchor(key, order)
  end
  if has_other_numbers and order.operation <= PEEK then
    key = convert(key, is_open, order)
  elseif not is_open then
    key.algorithm.open(key)
  end
  length = length + 1
  row_keys[length], row_orders[length] = key, order
  if order.ends_row then
    OPERATIONS[order.operation](length, times)
    length = 0
  end
end

for index = 1, #keys do
  -- The length of a value that was read in part is not known, so it is never written in place.
  if keys[index].changed then store(keys[index], not tails[index] and values[index] or '') end
end
if fairness then fairness.store_all() end
return table.concat(replies)
