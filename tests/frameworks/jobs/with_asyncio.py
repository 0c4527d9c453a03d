"""An asyncio server, which passes each request to an engine process and answers health checks."""

import asyncio
import multiprocessing
import sys

import work


def engine(connection):
    for number in iter(connection.recv, None):
        work.step(number, may_fail=True)
        connection.send(number)


async def ask(port, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request + b"\n")
    await reader.readline()
    writer.close()


async def send_requests(port):
    for number in range(work.STEPS):
        await ask(port, b"%d" % number)


async def main():
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=engine, args=(theirs,), name="Engine", daemon=True
    )
    process.start()
    answers = asyncio.Queue()
    asyncio.get_running_loop().add_reader(ours, lambda: answers.put_nowait(ours.recv()))

    async def serve(reader, writer):
        request = await reader.readline()
        if request != b"health\n":
            ours.send(int(request))
            await answers.get()
        writer.write(b"ok\n")
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    client = asyncio.create_task(send_requests(port))
    while not client.done():
        if not process.is_alive():
            sys.exit("Shutting down.")
        await ask(port, b"health")
        await asyncio.sleep(0.5)
    ours.send(None)
    process.join()


if __name__ == "__main__":
    asyncio.run(main())
