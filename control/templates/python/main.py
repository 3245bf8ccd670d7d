import openchia

names = sorted(openchia.inputs())
print(f"Hello from the sandbox. Inputs: {', '.join(names) or 'none'}")
(openchia.OUT / "hello.txt").write_text("Files left in /out are the run's outputs.\n")
openchia.result({"inputs": names})
