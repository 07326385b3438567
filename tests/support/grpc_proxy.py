"""A gRPC proxy on loopback that makes faults on request. A route is a method's name, such as AddJob."""

from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.support.proxy import Faults


class Call:
    """One call, and the things that a fault can do with it. An action returns the messages of the reply."""

    def __init__(self, channel, path, body, context):
        self._channel, self._path, self.body, self.context = channel, path, body, context
        self.route = path.rpartition("/")[2]
        self.deadline = context.time_remaining()

    def forward(self):
        try:
            yield from self._channel.unary_stream(self._path)(self.body, timeout=300)
        except grpc.RpcError as error:
            self.context.abort(error.code(), error.details())

    def deliver(self):
        """Pass the request on, and keep the reply from the client."""
        list(self._channel.unary_stream(self._path)(self.body, timeout=60))

    def fail(self, code="UNAVAILABLE"):
        self.context.abort(grpc.StatusCode[code], "made by the test")

    hang_up = fail

    def lose_reply(self):
        self.deliver()
        self.fail()


class GrpcProxy(Faults, grpc.GenericRpcHandler):
    def __init__(self, upstream):
        super().__init__()
        self._channel = grpc.insecure_channel(upstream, [("grpc.max_receive_message_length", -1)])
        self._server = grpc.server(ThreadPoolExecutor(16), handlers=[self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def service(self, details):
        def serve(body, context):
            call = Call(self._channel, details.method, body, context)
            yield from (self._action(call) or Call.forward)(call)

        return grpc.unary_stream_rpc_method_handler(serve)

    def close(self):
        self.heal()
        self._server.stop(0).wait()
        self._channel.close()
