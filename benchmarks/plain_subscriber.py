"""The least that a consumer of KV events can do: receive them with pyzmq, and decode them whole with msgspec."""

import sys

import msgspec
import zmq

if __name__ == "__main__":
    socket = zmq.Context().socket(zmq.SUB)
    socket.subscribe(b"")
    for endpoint in sys.argv[1:]:
        socket.connect(endpoint)
    while True:
        msgspec.msgpack.decode(socket.recv_multipart()[2])
