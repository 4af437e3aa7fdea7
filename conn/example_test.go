package conn_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/verbline/verbline/conn"
)

// The two calls that differ from a program on package net are Listen and Dial.
func Example() {
	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	go func() {
		if c, err := l.Accept(); err == nil {
			defer c.Close()
			fmt.Fprint(c, "hello")
		}
	}()

	c, err := conn.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	greeting, err := io.ReadAll(c)
	fmt.Println(string(greeting), err)
	// Output: hello <nil>
}

func ExampleInfoOf() {
	t, err := conn.NewTransport(conn.Config{Mode: conn.TCPOnly})
	if err != nil {
		log.Fatal(err)
	}
	defer t.Close()
	l, err := t.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	c, err := t.DialContext(context.Background(), "tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	if info, _ := conn.InfoOf(c); info.RDMA {
		fmt.Println("RDMA on", info.Device)
	} else {
		fmt.Println("TCP:", info.Fallback)
	}
	// Output: TCP: RDMA is switched off: the mode is TCPOnly
}

// With RequireRDMA, a dial fails rather than fall back, and says why.
func ExampleFallbackError() {
	t, err := conn.NewTransport(conn.Config{Mode: conn.RequireRDMA, Device: "mlx5_99"})
	if err != nil {
		log.Fatal(err)
	}
	defer t.Close()

	_, err = t.DialContext(context.Background(), "tcp", "127.0.0.1:7471")
	var why *conn.FallbackError
	if errors.As(err, &why) && (why.Reason == conn.ReasonNoDevice || why.Reason == conn.ReasonNoLibrary) {
		fmt.Println("this host cannot use mlx5_99")
	}
	// Output: this host cannot use mlx5_99
}

func ExampleWriteBuffers() {
	client, server := net.Pipe() // Any connection will do.
	go func() {
		defer client.Close()
		if _, err := conn.WriteBuffers(client, net.Buffers{[]byte("header, "), []byte("body")}); err != nil {
			log.Print(err)
		}
	}()
	got, err := io.ReadAll(server)
	fmt.Println(string(got), err)
	// Output: header, body <nil>
}
