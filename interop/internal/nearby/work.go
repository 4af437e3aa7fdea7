package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
)

type dialFunc func() (net.Conn, error)

// A work is a server, and the calls that are made to it.
type work struct {
	serve      func(net.Listener) error
	connect    func(dialFunc) ([]func() error, error)
	operations int // A call counts as this many. A pingpong is timed as half a round trip.
	batch      int
}

var works = map[string]work{
	"pingpong": {serveEach(pong), dialEach(ping), 2, 64},
	"stream":   {serveEach(receive), dialEach(send), 1, 16},
	"http":     {serveHTTP, connectHTTP, 1, 1},
	"grpc":     {serveGRPC, connectGRPC, 1, 1},
}

// A step is one end's part in a call.
type step func(c net.Conn, p []byte) error

func send(c net.Conn, p []byte) error {
	_, err := c.Write(p)
	return err
}

func receive(c net.Conn, p []byte) error {
	n, err := c.Read(p)
	if err == nil && n < len(p) {
		_, err = io.ReadFull(c, p[n:])
	}
	return err
}

func ping(c net.Conn, p []byte) error {
	if err := send(c, p); err != nil {
		return err
	}
	return receive(c, p)
}

func pong(c net.Conn, p []byte) error {
	if err := receive(c, p); err != nil {
		return err
	}
	return send(c, p)
}

// message returns bytes that have been written to, so that they are not all one page of zeros.
func message() []byte { return slices.Repeat([]byte{'m'}, *size) }

func serveEach(s step) func(net.Listener) error {
	return func(l net.Listener) error {
		for {
			c, err := l.Accept()
			if err != nil {
				return err
			}
			go func() {
				defer c.Close()
				for p := message(); s(c, p) == nil; {
				}
			}()
		}
	}
}

func dialEach(s step) func(dialFunc) ([]func() error, error) {
	return func(dial dialFunc) (calls []func() error, _ error) {
		for range *callers {
			c, err := dial()
			if err != nil {
				return nil, err
			}
			p := message()
			calls = append(calls, func() error { return s(c, p) })
		}
		return calls, nil
	}
}

func serveHTTP(l net.Listener) error {
	body := message()
	return http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(body) }))
}

func connectHTTP(dial dialFunc) ([]func() error, error) {
	client := http.Client{Transport: &http.Transport{
		MaxIdleConnsPerHost: *callers, DialContext: func(context.Context, string, string) (net.Conn, error) { return dial() },
	}}
	return slices.Repeat([]func() error{func() error {
		resp, err := client.Get("http://nearby/")
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		_, err = io.Copy(io.Discard, resp.Body)
		return err
	}}, *callers), nil
}

type echoService struct {
	pb.UnimplementedTestServiceServer
}

func (echoService) UnaryCall(_ context.Context, req *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: req.Payload}, nil
}

func serveGRPC(l net.Listener) error {
	server := grpc.NewServer()
	pb.RegisterTestServiceServer(server, echoService{})
	return server.Serve(l)
}

func connectGRPC(dial dialFunc) ([]func() error, error) {
	channel, err := grpc.NewClient("passthrough:///nearby", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return dial() }))
	if err != nil {
		return nil, err
	}
	client, req := pb.NewTestServiceClient(channel), &pb.SimpleRequest{Payload: &pb.Payload{Body: message()}}
	return slices.Repeat([]func() error{func() error {
		_, err := client.UnaryCall(context.Background(), req)
		return err
	}}, *callers), nil
}
