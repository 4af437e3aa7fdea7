package interop

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

func TestGRPC(t *testing.T) { runGRPC(t, conn.Config{Mode: conn.TCPOnly}) }

func TestGRPCOnSharedMemory(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("shared memory needs Linux")
	}
	runGRPC(t, conn.Config{SharedMemory: true})
}

func TestDeviceGRPC(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		runGRPC(t, conn.Config{Mode: conn.RequireRDMA, Device: device})
	})
}

func runGRPC(t *testing.T, cfg conn.Config) {
	for name, test := range map[string]func(*testing.T, *service){
		"unary":                          unaryCalls,
		"two-way streaming":              twoWayStreaming,
		"deadlines":                      deadlines,
		"GracefulStop":                   gracefulStop,
		"a handler finds its connection": handlerFindsItsConnection,
	} {
		t.Run(name, func(t *testing.T) {
			s := startService(t, cfg)
			test(t, s)
			require.NoError(t, s.channel.Close())
			s.server.GracefulStop() // Every write has then returned, and been counted.
			total := s.transport.Stats().Total
			assert.Equal(t, cfg.Mode == conn.RequireRDMA, total.Eager.Bytes > 0, "%+v", total)
			assert.Equal(t, cfg.Mode == conn.TCPOnly, total.TCP.Bytes > 0, "%+v", total)
			assert.Equal(t, cfg.SharedMemory, total.SharedMemory.Bytes > 0, "%+v", total)
		})
	}
}

func newTransport(t *testing.T, cfg conn.Config) *conn.Transport {
	transport, err := conn.NewTransport(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { transport.Close() })
	return transport
}

// A service is a server that echoes payloads, and a client of it.
type service struct {
	pb.UnimplementedTestServiceServer
	cfg       conn.Config
	transport *conn.Transport // the server's
	server    *grpc.Server
	served    chan error
	expired   chan error // what ended an EmptyCall
	channel   *grpc.ClientConn
	client    pb.TestServiceClient
}

func startService(t *testing.T, cfg conn.Config) *service {
	s := &service{cfg: cfg, transport: newTransport(t, cfg), server: grpc.NewServer(), served: make(chan error, 1), expired: make(chan error, 1)}
	l, err := s.transport.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	pb.RegisterTestServiceServer(s.server, s)
	go func() { s.served <- s.server.Serve(l) }()
	t.Cleanup(s.server.Stop)

	dialler := newTransport(t, cfg)
	s.channel, err = grpc.NewClient(l.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return dialler.DialContext(ctx, "tcp", address)
		}))
	require.NoError(t, err)
	t.Cleanup(func() { s.channel.Close() })
	s.client = pb.NewTestServiceClient(s.channel)
	return s
}

func (s *service) UnaryCall(ctx context.Context, req *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	resp := &pb.SimpleResponse{Payload: req.Payload}
	caller, _ := peer.FromContext(ctx)
	for _, c := range s.transport.Conns() {
		if c.RemoteAddr.String() == caller.Addr.String() {
			resp.ServerId = fmt.Sprint(c.Info.RDMA, " ", c.Info.Device)
		}
	}
	return resp, nil
}

// EmptyCall never answers.
func (s *service) EmptyCall(ctx context.Context, _ *pb.Empty) (*pb.Empty, error) {
	<-ctx.Done()
	s.expired <- ctx.Err()
	return nil, status.FromContextError(ctx.Err()).Err()
}

func (s *service) FullDuplexCall(stream pb.TestService_FullDuplexCallServer) error {
	for {
		req, err := stream.Recv()
		if err == nil {
			err = stream.Send(&pb.StreamingOutputCallResponse{Payload: req.Payload})
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	t.Cleanup(cancel)
	return ctx
}

func (s *service) echo(ctx context.Context, n int) error {
	body := testbed.Bytes(n, n)
	resp, err := s.client.UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: body}})
	if err == nil && !bytes.Equal(body, resp.GetPayload().GetBody()) {
		err = fmt.Errorf("%d bytes came back changed", n)
	}
	return err
}

func send(stream pb.TestService_FullDuplexCallClient, n int) error {
	return stream.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: testbed.Bytes(n, n)}})
}

func expect(stream pb.TestService_FullDuplexCallClient, n int) error {
	resp, err := stream.Recv()
	if err == nil && !bytes.Equal(testbed.Bytes(n, n), resp.GetPayload().GetBody()) {
		err = fmt.Errorf("%d bytes came back changed", n)
	}
	return err
}

func shorter(n, short int) int {
	if testing.Short() {
		return short
	}
	return n
}

func unaryCalls(t *testing.T, s *service) {
	ctx := patient(t)
	var calls sync.WaitGroup
	for shift := range shorter(21, 18) {
		calls.Go(func() { assert.NoError(t, s.echo(ctx, 1<<shift)) })
	}
	calls.Wait()
}

func twoWayStreaming(t *testing.T, s *service) {
	const step = 500
	messages := shorter(100, 40)
	stream, err := s.client.FullDuplexCall(patient(t))
	require.NoError(t, err)
	sent := make(chan error, 1)
	go func() {
		var err error
		for i := 0; i < messages && err == nil; i++ {
			err = send(stream, i*step)
		}
		sent <- errors.Join(err, stream.CloseSend())
	}()
	for i := range messages {
		require.NoError(t, expect(stream, i*step))
	}
	require.Equal(t, io.EOF, expect(stream, 0))
	require.NoError(t, <-sent)
}

func deadlines(t *testing.T, s *service) {
	require.NoError(t, s.echo(patient(t), 1))
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()

	// Nobody reads this stream's answers, so it is stuck in flow control when time is up.
	stream, err := s.client.FullDuplexCall(ctx)
	require.NoError(t, err)
	var sending sync.WaitGroup
	sending.Go(func() {
		for err := error(nil); err == nil; {
			err = send(stream, 32<<10)
		}
	})
	_, err = s.client.EmptyCall(ctx, new(pb.Empty))
	assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
	select {
	case err := <-s.expired:
		assert.Error(t, err)
	case <-patient(t).Done():
		assert.Fail(t, "the handler never heard of it")
	}
	sending.Wait()
	for err = nil; err == nil; {
		err = expect(stream, 32<<10)
	}
	assert.Equal(t, codes.DeadlineExceeded, status.Code(err))

	require.NoError(t, s.echo(patient(t), 100<<10))
	stats := s.transport.Stats()
	assert.EqualValues(t, 1, stats.RDMAOpened+stats.SharedMemoryOpened+stats.Fallbacks[conn.ReasonPlainPeer], "one connection served throughout")
}

func gracefulStop(t *testing.T, s *service) {
	ctx := patient(t)
	stream, err := s.client.FullDuplexCall(ctx)
	require.NoError(t, err)
	require.NoError(t, errors.Join(send(stream, 10), expect(stream, 10)))

	stopped := make(chan struct{})
	go func() {
		s.server.GracefulStop()
		close(stopped)
	}()
	require.True(t, s.channel.WaitForStateChange(ctx, connectivity.Ready))
	assert.Equal(t, codes.Unavailable, status.Code(s.echo(ctx, 1)), "new calls are turned away")

	const n = 300 << 10
	require.NoError(t, errors.Join(send(stream, n), stream.CloseSend(), expect(stream, n)), "the old one is served")
	require.Equal(t, io.EOF, expect(stream, 0))
	<-stopped
	require.NoError(t, <-s.served)
	assert.Empty(t, s.transport.Conns())
}

func handlerFindsItsConnection(t *testing.T, s *service) {
	resp, err := s.client.UnaryCall(patient(t), new(pb.SimpleRequest))
	require.NoError(t, err)
	assert.Equal(t, fmt.Sprint(s.cfg.Mode == conn.RequireRDMA, " ", s.cfg.Device), resp.ServerId)
}
