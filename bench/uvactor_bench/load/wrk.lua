-- Sends the bytes in $REQUEST_FILE, and prints a line of JSON with the latency at each of $PERCENTILES.
-- It defines no response(), because that callback would slow wrk down.

local percentiles = os.getenv("PERCENTILES")

function init()
  local file = assert(io.open(os.getenv("REQUEST_FILE"), "rb"))
  local bytes = file:read("*a")
  file:close()
  -- With no global request(), wrk fetches the bytes once and sends them from C.
  wrk.request = function() return bytes end
end

function done(summary, latency)
  local values = {}
  for percentile in percentiles:gmatch("%S+") do
    values[#values + 1] = tonumber(percentile) == 0 and latency.min or latency:percentile(tonumber(percentile))
  end
  local errors = summary.errors
  print(string.format(
    '{"duration":%d,"requests":%d,"refused":%d,"lost":%d,"status":%d,"mean":%f,"max":%d,"percentiles":[%s]}',
    summary.duration, summary.requests, errors.connect, errors.read + errors.write, errors.status,
    summary.requests > 0 and latency.mean or 0, latency.max, table.concat(values, ",")))
end
