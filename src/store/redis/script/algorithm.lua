-- Each algorithm is a table of functions over a `key`, and mirrors its twin in src/algorithm.
--
-- A key has the numbers it is counted under (`count`, `period`, `size`), two numbers `a` and `b`
-- and a `list` of bytes whose meaning is the algorithm's, and `now`, the time on its own clock.
local floor, ceil, min, max, substring = math.floor, math.ceil, math.min, math.max, string.sub

-- Above every number we write. NaN fails both comparisons.
local function is_sane(number)
  return number >= 0 and number < 1e30
end

