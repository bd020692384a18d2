-- Writes the values that have changed. Turning a number into text is slow, so a large batch keeps the texts.
local key_count = #KEYS
local texts = key_count > 8 and {}
for index = 1, key_count do
  local life = lives[index]
  if life == 0 then
    call('SETRANGE', KEYS[index], '0', values[index])
  elseif life then
    local text = texts and texts[life] or string.format('%d', life)
    if texts then texts[life] = text end
    call('SETEX', KEYS[index], text, values[index])
  end
end
return reply_count == 1 and replies[1] or table.concat(replies, '', 1, reply_count)
