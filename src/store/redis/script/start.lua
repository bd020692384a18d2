-- What the fast path and the general script share. script.rs puts the parts together, wire.rs writes
-- ARGV and reply.rs reads the reply. ARGV[1] holds the commands, and ARGV[2] the items: each a command at a key.
-- It all runs under Lua 5.1, as in Redis, and under 5.4, where `%d` takes no fraction.
local call, pack, unpack_bytes, KEYS = redis.call, struct.pack, struct.unpack, KEYS
local unpack, command_bytes, items = table.unpack or unpack, ARGV[1], ARGV[2]

local BUCKET, WARM_UP, WINDOW, SLOTS = 1, 2, 3, 4
local PASSED, QUEUED, ALLOWED, REFUSED, STRUCK, NO_ROOM = 1, 2, 3, 4, 5, 6
local ITEM, ITEM_BYTES, COMMAND_BYTES, RECORD = '<HI4H', 8, 143, '<BHdddddddd'

-- Format 1 of a stored value: see docs/redis-format.md.
local MAGIC, HEAD, HEAD_BYTES, CENTURY = 'sl1', '<c3dddddddddd', 83, 3.2e15
-- Writing in place is cheaper for Redis than setting a key anew. So a key is kept for twice
-- the time it needs to recover, or LINGER more at most, and most writes leave the expiry as it is.
local LINGER = 10000000

-- Each key's value, the replies so far, and the first item that is still to be run. Tables start with
-- room for a small batch, since growing one costs as much as a decision.
local values, replies, reply_count, next_item = nil, { false, false, false, false }, 0, 1
-- For each key whose value has changed: its new life in seconds, or 0 if it is to be written in place.
local lives = { false, false, false, false }

