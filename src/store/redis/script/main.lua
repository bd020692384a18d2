-- Runs a batch. ARGV[1] holds the limits and ARGV[2] the instructions.
local limits, position = {}, 1
while position <= #ARGV[1] do
  local algorithm, pays_later, count, period, size, age
  algorithm, pays_later, count, period, size, age, position = unpack_bytes('<BBdddd', ARGV[1], position)
  limits[#limits + 1] = {
    algorithm = algorithm, pays_later = pays_later == 1, count = count, period = period, size = size, age = age,
  }
end

local instructions, visit, store_all = ARGV[2], nil, nil
position = 1
while position <= #instructions do
  local operation, times, length, index, last, limit, cost, x, y, z
  operation, times, length, index, last, limit, cost, x, y, z, position =
    unpack_bytes('<BHBHHHdddd', instructions, position)
  limit = limits[limit]
  local is_plain = operation == TAKE and length == 1 and limit.algorithm == BUCKET and not limit.pays_later and z == 0
  while index <= last do
    if is_plain then index = take_plainly(limit, cost, times, index, last) end
    if index > last then break end
    if not visit then visit, store_all = define_gates() end
    visit(operation, times, length, index, limit, cost, x, y, z)
    index = index + 1
  end
end

if store_all then store_all() end
return table.concat(replies)
