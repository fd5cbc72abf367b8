-- One step on each key, with three arguments for each: a letter and an owner, a value, and a
-- lifetime in milliseconds.
--
-- In progress, a record is "P", its owner (16 bytes), its ttl (13 digits) and its data. It lives for
-- its lease and then its ttl, so the lease has ended once no more than the ttl is left.
-- Completed, it is "C", its owner and its data.
--
-- The script has no shebang and reads before it writes, so a server that is out of memory replays.

local function lease_has_ended(key, record)
  return redis.call('PTTL', key) <= tonumber(string.sub(record, 18, 30))
end

local function step(key, order, value, lifetime)
  local letter, record = string.sub(order, 1, 1), redis.call('GET', key)
  if not record then
    if letter ~= 'c' then return 0 end
    redis.call('SET', key, value, 'PX', lifetime)
    return 1
  end

  local in_progress = string.sub(record, 1, 1) == 'P'
  if letter == 'c' or letter == 'g' then
    if in_progress and lease_has_ended(key, record) then return { record } end
    return record
  end

  if string.sub(record, 2, 17) ~= string.sub(order, 2) then return 0 end
  if letter == 'f' then return redis.call('DEL', key) end
  if not in_progress then return letter == 's' and 1 or 0 end
  if letter == 'x' then return redis.call('DEL', key) end
  if letter == 'r' then
    if string.sub(record, 18, 30) ~= value then redis.call('SETRANGE', key, 17, value) end
    return redis.call('PEXPIRE', key, lifetime)
  end
  if letter == 't' and not lease_has_ended(key, record) then return 0 end
  redis.call('SET', key, value, 'PX', lifetime)
  return 1
end

local replies = {}
for index, key in ipairs(KEYS) do
  local succeeded, reply = pcall(step, key, ARGV[index * 3 - 2], ARGV[index * 3 - 1], ARGV[index * 3])
  if not succeeded then
    local message = type(reply) == 'table' and reply.err or tostring(reply)
    -- A replica fails them all, so that the client looks for the new primary.
    if string.find(message, 'READONLY', 1, true) then return { err = 'READONLY this is a replica' } end
    reply = { ok = message }
  end
  replies[index] = reply
end
return replies
