-- For wrk: the requests of 1,000 clients behind a proxy, in turn.
local requests, sent = {}, 0

function init()
  for client = 1, 1000 do
    requests[client] = wrk.format('GET', '/v1/orders/42', {
      ['Host'] = 'api.example.com',
      ['Authorization'] = string.format('Bearer sk-%029d', client),
      ['X-Plan'] = 'pro',
      ['X-Forwarded-For'] = string.format('198.18.%d.%d', client / 256, client % 256),
    })
  end
end

function request()
  sent = sent + 1
  return requests[sent % 1000 + 1]
end
