-- Times are microseconds on the server's clock: Lua's doubles hold those exactly, but not nanoseconds.
local server_time = redis.call('TIME')
local server_now = server_time[1] * 1000000 + server_time[2]

-- Rounds a key's life up, with room for Redis's own clock, which was read before the script began.
local SPARE_SECONDS = 1.1

