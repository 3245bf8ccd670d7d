"""An ordinary program: it knows nothing of openchia, and has no token."""

import urllib.error
import urllib.request

for path in ["/forecast/oslo", "/admin"]:
    try:
        print(path, "->", urllib.request.urlopen(f"https://localhost:8443{path}").read().decode())
    except urllib.error.HTTPError as error:
        print(path, "->", error.code)
