-- A query, which is a script of its own: see `Query` in remote/query.rs. query.rs writes ARGV and reads the reply.
if ARGV[1] == 'scan' then
  -- KEYS[1] only brings the script to the right server. A refusal is an answer, and no outage.
  local found = redis.pcall('SCAN', ARGV[2], 'MATCH', ARGV[3], 'COUNT', ARGV[4])
  return found.err and { found.err } or found
end

-- ARGV has how many of KEYS are to be read, what the first must hold, and a life and a value for each other key.
local reads, values = tonumber(ARGV[1]), {}
if reads > 0 then values = redis.call('MGET', (table.unpack or unpack)(KEYS, 1, reads)) end
if reads == 0 or (values[1] or '') == ARGV[2] then
  for index = 1, #KEYS - reads do
    redis.call('SETEX', KEYS[reads + index], ARGV[1 + 2 * index], ARGV[2 + 2 * index])
  end
end
return { string.format('%.0f', server_now), values }
