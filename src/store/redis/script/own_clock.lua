-- The server does not tell scripts its time, so the instance sends its own, in microseconds.
local server_now, is_own_clock = tonumber(ARGV[#ARGV]), true

-- Rounds a key's life up, with room for the instances' clocks to differ.
local SPARE_SECONDS = 5

