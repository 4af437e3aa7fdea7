// Nearby times one kind of work between itself and a child process, over one transport, and
// prints the nanoseconds that each operation took. scripts/peers runs it.
//
//	nearby [FLAG...] pingpong|stream|http|grpc shm|tcp|unix
package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"

	"github.com/verbline/verbline/conn"
)

var (
	size     = flag.Int("size", 64, "the bytes in a message")
	callers  = flag.Int("callers", 1, "callers at once; all but those of grpc have a connection each")
	spin     = flag.Duration("spin", 0, "Config.Spin")
	duration = flag.Duration("for", time.Second, "how long to time the work, after a quarter of that untimed")
	isServer = flag.Bool("serve", false, "be the child")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "nearby:", err)
		os.Exit(1)
	}
}

func run() error {
	w, known := works[flag.Arg(0)]
	if !known || *size < 1 || *callers < 1 {
		return errors.New("give pingpong, stream, http or grpc, then shm, tcp or unix, and positive numbers")
	}
	n, err := newNetwork(flag.Arg(1))
	if err != nil {
		return err
	}
	if *isServer {
		return serve(w, n)
	}
	address, stop, err := startServer()
	if err != nil {
		return err
	}
	defer stop()
	calls, err := w.connect(func() (net.Conn, error) { return n.dial(address) })
	if err == nil {
		_, err = measure(calls, w.batch, *duration/4)
	}
	if err != nil {
		return err
	}
	each, err := measure(calls, w.batch, *duration)
	if err == nil {
		fmt.Printf("%.1f\n", each/float64(w.operations))
	}
	return err
}

// serve lasts until its input ends.
func serve(w work, n network) error {
	l, err := n.listen()
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	ended := make(chan error, 2)
	go func() { ended <- w.serve(l) }()
	go func() {
		_, err := io.Copy(io.Discard, os.Stdin)
		ended <- err
	}()
	return <-ended
}

func startServer() (address string, stop func(), err error) {
	self, err := os.Executable()
	if err != nil {
		return "", nil, err
	}
	child := exec.Command(self, append([]string{"-serve"}, os.Args[1:]...)...)
	child.Stderr = os.Stderr
	in, inErr := child.StdinPipe()
	out, outErr := child.StdoutPipe()
	if err := errors.Join(inErr, outErr, child.Start()); err != nil {
		return "", nil, err
	}
	address, err = bufio.NewReader(out).ReadString('\n')
	return strings.TrimSpace(address), func() { _, _ = in.Close(), child.Wait() }, err
}

// measure runs all the calls at once for d, and returns the nanoseconds for each that was made.
// It reads the clock only after a batch of them.
func measure(calls []func() error, batch int, d time.Duration) (float64, error) {
	var running sync.WaitGroup
	counts, errs, began := make([]int, len(calls)), make([]error, len(calls)), time.Now()
	for i, call := range calls {
		running.Go(func() {
			made := 0
			for ; made%batch != 0 || time.Since(began) < d; made++ {
				if err := call(); err != nil {
					errs[i] = err
					return
				}
			}
			counts[i] = made
		})
	}
	running.Wait()
	elapsed, total := time.Since(began), 0
	for _, n := range counts {
		total += n
	}
	return float64(elapsed) / float64(total), errors.Join(errs...)
}

// A network is one of the transports.
type network struct {
	listen func() (net.Listener, error)
	dial   func(address string) (net.Conn, error)
}

func newNetwork(name string) (network, error) {
	const loopback = "127.0.0.1:0"
	kernel := func(at string) network {
		return network{func() (net.Listener, error) { return net.Listen(name, at) }, func(a string) (net.Conn, error) { return net.Dial(name, a) }}
	}
	switch name {
	case "tcp":
		return kernel(loopback), nil
	case "unix":
		return kernel(fmt.Sprint("@nearby", os.Getpid())), nil
	case "shm":
		t, err := conn.NewTransport(conn.Config{SharedMemory: true, Spin: *spin})
		return network{func() (net.Listener, error) { return t.Listen("tcp", loopback) }, func(address string) (net.Conn, error) {
			c, err := t.DialContext(context.Background(), "tcp", address)
			if info, _ := conn.InfoOf(c); err == nil && !info.SharedMemory {
				return nil, fmt.Errorf("not on shared memory: %w", info.SharedMemoryFallback)
			}
			return c, err
		}}, err
	}
	return network{}, fmt.Errorf("%q is not shm, tcp or unix", name)
}
