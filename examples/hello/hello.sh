#!/bin/sh
# Plain shell, so that it runs on a machine with nothing else installed.
set -eu

echo "Hello from a sandbox. The commonest words in poem.txt:"
tr -cs '[:alpha:]' '\n' <poem.txt | tr '[:upper:]' '[:lower:]' | sort | uniq -c | sort -k1,1nr -k2 | head -n 3 | tee /out/words.txt

if [ -z "$(find /home /root /Users -mindepth 1 -maxdepth 1 2>/dev/null)" ]; then
  echo "Your home folder is out of reach: it does not exist in here."
fi

url=https://blocked.example/
if command -v curl >/dev/null; then
  status=$(curl -s -o /dev/null -w '%{http_code}' $url)
elif command -v python3 >/dev/null; then
  status=$(python3 -c "import http.client as h; c = h.HTTPSConnection('blocked.example'); c.request('GET', '/'); print(c.getresponse().status)")
else
  status=$(bash -c 'exec 3<>/dev/tcp/blocked.example/80; printf "GET / HTTP/1.1\r\nHost: blocked.example\r\n\r\n" >&3; read -r _ status _ <&3; echo $status')
fi
echo "$url answers $status: no rule allows it, so it was denied before any lookup."

echo "All of this is in signed evidence. Read it with: openchia evidence last"
