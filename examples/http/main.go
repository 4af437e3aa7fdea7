// Command http runs a net/http server and client over verbline, and says what
// carried the request.
//
//	go run ./examples/http
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"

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
	server := &http.Server{Handler: http.HandlerFunc(greet), ConnContext: withConn, ReadHeaderTimeout: time.Minute}
	defer server.Close()
	go func() { _ = server.Serve(l) }() // It ends with Close.

	transport := &http.Transport{DialContext: conn.DialContext} // This replaces a net.Dialer.
	defer transport.CloseIdleConnections()
	resp, err := (&http.Client{Transport: transport}).Get("http://" + l.Addr().String())
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	_, err = io.Copy(out, resp.Body)
	return err
}

type connKey struct{}

// withConn is needed only by a handler that asks about its connection.
func withConn(ctx context.Context, c net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, c)
}

func greet(w http.ResponseWriter, req *http.Request) {
	switch info, _ := conn.InfoOf(req.Context().Value(connKey{}).(net.Conn)); {
	case info.RDMA:
		fmt.Fprintf(w, "%s over RDMA on %s\n", req.Proto, info.Device)
	case info.SharedMemory:
		fmt.Fprintf(w, "%s over shared memory\n", req.Proto)
	default:
		fmt.Fprintf(w, "%s over TCP: %v\n", req.Proto, info.Fallback)
	}
}
