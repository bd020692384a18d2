-- A stand-in for a server whose scripts run under Lua 5.4, as Dragonfly's do. It speaks RESP on its standard
-- input and output, and has only the commands that the store uses. No key expires.
local data = {}
local commands = {
  TIME = function() return { tostring(os.time()), '0' } end,
  DEL = function(name) data[name] = nil end,
  SETRANGE = function(name, _, value) data[name] = value .. (data[name] or ''):sub(#value + 1) end,
  GETRANGE = function(name, first, last) return (data[name] or ''):sub(first + 1, last < 0 and last or last + 1) end,
}

function commands.SETEX(name, seconds, value)
  assert(seconds:match('^[1-9]%d*$'), 'the seconds are no positive integer')
  data[name] = value
end

function commands.MGET(...)
  local values = {}
  for index, name in ipairs({ ... }) do values[index] = data[name] or false end
  return values
end

local function call(name, ...)
  return commands[name](...)
end
redis = { call = call, pcall = call, error_reply = function(text) return { err = text } end }
struct = { pack = string.pack, unpack = string.unpack }

local scripts = {}

local function load_script(source)
  local path = os.tmpname()
  io.open(path, 'w'):write(source):close()
  local hash = io.popen('sha1sum ' .. path):read(40)
  os.remove(path)
  scripts[hash] = assert(load(source, '=script'))
  return scripts[hash]
end

local function encode(value)
  if type(value) == 'string' then return '$' .. #value .. '\r\n' .. value end
  if not value then return '$-1' end
  local lines = { '*' .. #value }
  for index, item in ipairs(value) do lines[index + 1] = encode(item) end
  return table.concat(lines, '\r\n')
end

local function answer(words)
  if words[1] == 'PING' then return '+PONG' end
  local script = words[1] == 'EVAL' and load_script(words[2]) or scripts[words[2]]
  local keys = tonumber(words[3])
  KEYS, ARGV = { table.unpack(words, 4, 3 + keys) }, { table.unpack(words, 4 + keys) }
  local has_run, result = pcall(script)
  if not has_run then return '-ERR ' .. result end
  return result.err and '-' .. result.err or encode(result)
end

for head in io.lines() do
  local words = {}
  for index = 1, tonumber(head:sub(2)) do
    words[index] = io.read(tonumber(io.read():sub(2)) + 2):sub(1, -3)
  end
  io.write(answer(words), '\r\n')
  io.flush()
end
