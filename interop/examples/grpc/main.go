// Command grpc runs a gRPC server and client over verbline, and says what carried
// the call. The service is gRPC's own health check, which needs no generated code.
//
//	go -C interop run ./examples/grpc
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	"github.com/verbline/verbline/conn"
)

func main() {
	if err := run(os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer) error {
	l, err := conn.Listen("tcp", "127.0.0.1:0") // This replaces net.Listen.
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(report(out)))
	healthpb.RegisterHealthServer(server, health.NewServer())
	defer server.GracefulStop()
	go func() { _ = server.Serve(l) }() // It ends with GracefulStop.

	client, err := grpc.NewClient(l.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return conn.DialContext(ctx, "tcp", address)
		}))
	if err != nil {
		return err
	}
	defer client.Close()

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	_, err = healthpb.NewHealthClient(client).Check(ctx, new(healthpb.HealthCheckRequest))
	return err
}

// report prints each call's transport. gRPC hides the connection, so it is found
// by the peer's address, in a search of every open connection.
func report(out io.Writer) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, call *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		caller, _ := peer.FromContext(ctx)
		for _, c := range conn.Default().Conns() {
			switch {
			case c.RemoteAddr.String() != caller.Addr.String():
			case c.Info.RDMA:
				fmt.Fprintf(out, "%s over RDMA on %s\n", call.FullMethod, c.Info.Device)
			case c.Info.SharedMemory:
				fmt.Fprintf(out, "%s over shared memory\n", call.FullMethod)
			default:
				fmt.Fprintf(out, "%s over TCP: %v\n", call.FullMethod, c.Info.Fallback)
			}
		}
		return handle(ctx, req)
	}
}
