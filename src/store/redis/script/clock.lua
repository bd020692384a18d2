-- Times are microseconds on the server's clock: Lua's doubles hold those exactly, but not nanoseconds.
local server_time = redis.call('TIME')
local server_now = server_time[1] * 1000000 + server_time[2]

-- Redis expires keys by the millisecond, and must not do so before they have recovered.
local SPARE_MILLISECONDS = 1

