-- Times are microseconds on the server's clock: Lua's doubles hold those exactly, but not nanoseconds.
local server_time = redis.pcall('TIME')
if not server_time[2] then return redis.error_reply('NOTIME the script may not read the clock') end
local server_now, is_own_clock = server_time[1] * 1000000 + server_time[2], false

-- Rounds a key's life up, with room for Redis's own clock, which was read before the script began.
local SPARE_SECONDS = 1.1

