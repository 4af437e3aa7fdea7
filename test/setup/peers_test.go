package setup

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// A newPartyFunc returns a party that has a device.
type newPartyFunc func(*testing.T, conn.Config) *rig.Party

// onSimulated runs a test with parties that share a simulated fabric.
func onSimulated(t *testing.T, test func(*testing.T, newPartyFunc)) {
	t.Parallel()
	fabric := rig.NewFabric(t)
	test(t, func(t *testing.T, cfg conn.Config) *rig.Party {
		return rig.NewParty(t, fabric.NewHost(simdev.MLX5()), cfg)
	})
}

// onEachDevice runs a test with parties on each real device.
func onEachDevice(t *testing.T, test func(*testing.T, newPartyFunc)) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		test(t, func(t *testing.T, cfg conn.Config) *rig.Party {
			cfg.Device = device
			return rig.NewParty(t, nil, cfg)
		})
	})
}

func dialPlain(tb testing.TB, address string) net.Conn {
	c, err := net.Dial("tcp", address)
	require.NoError(tb, err)
	require.NoError(tb, c.SetDeadline(time.Now().Add(testbed.Patience)))
	tb.Cleanup(func() { c.Close() })
	return c
}

// A countingListener counts what it accepts.
type countingListener struct {
	net.Listener
	accepted atomic.Int32
}

func (l *countingListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err == nil {
		l.accepted.Add(1)
	}
	return c, err
}

// serveEach handles and then closes each connection, until the test ends.
func serveEach(tb testing.TB, l net.Listener, handle func(net.Conn)) {
	var running sync.WaitGroup
	running.Go(func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			running.Go(func() {
				defer c.Close()
				<-tb.Context().Done()
			})
			running.Go(func() {
				defer c.Close()
				handle(c)
			})
		}
	})
	tb.Cleanup(func() {
		l.Close()
		running.Wait()
	})
}

func echoBack(c net.Conn) { _, _ = io.Copy(c, c) }

// ask sends a request, which may be empty, and fails unless the answer is as given.
func ask(c net.Conn, request, answer string) error {
	if err := c.SetDeadline(time.Now().Add(testbed.Patience)); err != nil {
		return err
	}
	if _, err := io.WriteString(c, request); err != nil {
		return err
	}
	got := make([]byte, len(answer))
	if n, err := io.ReadFull(c, got); err != nil || string(got) != answer {
		return errors.Join(fmt.Errorf("got %q, want %q", got[:n], answer), err)
	}
	return nil
}

func TestOnePortServesEveryClient(t *testing.T)       { onSimulated(t, onePortServesEveryClient) }
func TestDeviceOnePortServesEveryClient(t *testing.T) { onEachDevice(t, onePortServesEveryClient) }

func onePortServesEveryClient(t *testing.T, newParty newPartyFunc) {
	server := newParty(t, conn.Config{})
	l := server.ListenOnLoopback(t)

	// Each client is told its transport once all three are there: by HTTP if it
	// has begun a request, and otherwise in a greeting.
	var arrived atomic.Int32
	together := make(chan conn.Stats, 1)
	release := make(chan struct{})
	var curlMayCome sync.WaitGroup
	curlMayCome.Add(2)
	serveEach(t, l, func(c net.Conn) {
		transport := "rdma"
		if !rig.InfoOf(t, c).RDMA {
			transport = string(rig.FallbackOf(t, c).Reason)
		}
		if arrived.Add(1) < 3 {
			curlMayCome.Done()
			select {
			case <-release:
				fmt.Fprint(c, "220 ", transport)
			case <-t.Context().Done():
			}
			return
		}
		together <- server.Stats()
		close(release)
		if req, err := http.ReadRequest(bufio.NewReader(c)); assert.NoError(t, err) {
			fmt.Fprint(c, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n", req.Method, " ", req.URL.Path, " ", transport)
		}
	})

	silent := dialPlain(t, l.Addr().String())
	fast, err := newParty(t, rig.Strict).Dial(l.Addr().String())
	require.NoError(t, err)
	curlMayCome.Wait()
	out, err := exec.Command("curl", "-q", "--silent", "--show-error", "--noproxy", "*", "--max-time", "90", "http://"+l.Addr().String()+"/page").CombinedOutput()
	require.NoError(t, err, "%s", out)

	assert.Equal(t, "GET /page plain_peer", string(out))
	assert.NoError(t, ask(silent, "", "220 plain_peer"))
	assert.NoError(t, ask(fast, "", "220 rdma"))
	stats := rig.Within(t, together)
	assert.Equal(t, 1, stats.RDMAConns)
	assert.Equal(t, 2, stats.TCPConns)
}

func TestDiallerReachesPlainServers(t *testing.T)       { onSimulated(t, diallerReachesPlainServers) }
func TestDeviceDiallerReachesPlainServers(t *testing.T) { onEachDevice(t, diallerReachesPlainServers) }

func diallerReachesPlainServers(t *testing.T, newParty newPartyFunc) {
	// Each starts a server on l, and returns one exchange with it.
	type starter func(t *testing.T, l net.Listener) func(net.Conn) error
	raw := func(handle func(net.Conn), request, answer string) starter {
		return func(t *testing.T, l net.Listener) func(net.Conn) error {
			serveEach(t, l, handle)
			return func(c net.Conn) error { return ask(c, request, answer) }
		}
	}
	web := func(start func(*httptest.Server)) starter {
		return func(t *testing.T, l net.Listener) func(net.Conn) error {
			s := &httptest.Server{Listener: l, Config: &http.Server{Handler: http.HandlerFunc(rig.ServePath), ErrorLog: log.New(io.Discard, "", 0)}}
			start(s)
			t.Cleanup(s.Close)
			return func(c net.Conn) error {
				transport := s.Client().Transport.(*http.Transport).Clone()
				transport.DisableKeepAlives = true
				transport.DialContext = func(context.Context, string, string) (net.Conn, error) { return c, nil }
				got, err := rig.BodyOf((&http.Client{Transport: transport}).Get(s.URL + "/page"))
				assert.Equal(t, "/page", got)
				return err
			}
		}
	}
	for name, startServer := range map[string]starter{
		"HTTP":         web((*httptest.Server).Start),
		"TLS":          web((*httptest.Server).StartTLS),
		"echo":         raw(echoBack, "ping", "ping"),
		"speaks first": raw(func(c net.Conn) { fmt.Fprint(c, "220 ready\r\n"); echoBack(c) }, "", "220 ready\r\n"),
		"length-prefixed": raw(func(c net.Conn) {
			var length uint32
			if binary.Read(c, binary.BigEndian, &length) == nil {
				if body, _ := io.ReadAll(io.LimitReader(c, int64(length))); len(body) == int(length) {
					_, _ = c.Write(body)
				}
			}
		}, "\x00\x00\x00\x04ping", "ping"),
		"hangs up": raw(func(c net.Conn) {
			if line, _ := bufio.NewReader(c).ReadString('\n'); line == "ping\n" {
				fmt.Fprint(c, "pong")
			}
		}, "ping\n", "pong"),
	} {
		t.Run(name, func(t *testing.T) {
			l := &countingListener{Listener: rig.ListenPlain(t)}
			exchange, client := startServer(t, l), newParty(t, conn.Config{})
			for _, accepted := range []int32{2, 3} {
				c, err := client.Dial(l.Addr().String())
				require.NoError(t, err)
				assert.Equal(t, conn.ReasonPlainPeer, rig.FallbackOf(t, c).Reason)
				require.NoError(t, exchange(c))
				assert.Equal(t, accepted, l.accepted.Load(), "only the first dial sends a hello")
				c.Close()
			}
			assert.Zero(t, client.Stats().Total.Eager)
		})
	}
}

// helloOf returns all that a server without verbline receives on a first dial.
func helloOf(t *testing.T, client *rig.Party) string {
	l := rig.ListenPlain(t)
	dialled := rig.Start(func() error { _, err := client.Dial(l.Addr().String()); return err })
	c, err := l.Accept()
	require.NoError(t, err)
	defer c.Close()
	require.NoError(t, rig.CloseWrite(c))
	hello, err := io.ReadAll(c)
	require.NoError(t, err)
	require.NoError(t, dialled())
	return string(hello)
}

func TestPlainServerSeesOnePrintableLine(t *testing.T) {
	hello := helloOf(t, rig.Simulate(t, simdev.MLX5(), conn.Config{}).Client)
	assert.Regexp(t, `^VERBLINE [0-9a-f]{4} \{[ -~]+\}\r\n$`, hello)
	t.Log(hello)
}

func TestDiallerThatCannotUseRDMASendsNoHello(t *testing.T) {
	for reason, client := range map[conn.Reason]*rig.Party{
		conn.ReasonDisabled: rig.NewParty(t, rig.NewFabric(t).NewHost(simdev.MLX5()), conn.Config{Mode: conn.TCPOnly}),
		conn.ReasonNoDevice: rig.NewParty(t, rig.NewFabric(t).NewHost(), conn.Config{}),
	} {
		l := &countingListener{Listener: rig.ListenPlain(t)}
		serveEach(t, l, echoBack)
		c, err := client.Dial(l.Addr().String())
		require.NoError(t, err)
		require.NoError(t, ask(c, "ping", "ping"))
		assert.Equal(t, reason, rig.FallbackOf(t, c).Reason)
		assert.EqualValues(t, 1, l.accepted.Load())
	}
}

func TestRequireRDMANeverRedials(t *testing.T) {
	l := &countingListener{Listener: rig.ListenPlain(t)}
	serveEach(t, l, echoBack)
	client := rig.Simulate(t, simdev.MLX5(), rig.Strict).Client
	_, err := client.Dial(l.Addr().String())
	require.IsType(t, new(net.OpError), err)
	assert.Equal(t, conn.ReasonPlainPeer, rig.ReasonOf(t, err).Reason)
	assert.Equal(t, map[conn.Reason]int64{conn.ReasonPlainPeer: 1}, client.Stats().Refusals)

	require.NoError(t, ask(dialPlain(t, l.Addr().String()), "ping", "ping"))
	assert.EqualValues(t, 2, l.accepted.Load(), "a second dial would have been accepted before this one")
}

func TestAcceptSkipsFailedHandshakes(t *testing.T) {
	for name, cfg := range map[string]conn.Config{"Auto": {}, "RequireRDMA": rig.Strict} {
		t.Run(name, func(t *testing.T) {
			r := rig.Simulate(t, simdev.MLX5(), cfg)
			hello := helloOf(t, rig.Simulate(t, simdev.MLX5(), conn.Config{}).Client)
			openings := []string{"VERBLINE nonsense", "VERBLINE 0002 {}\r\n", hello[:len(hello)/2]}
			if cfg.Mode == conn.RequireRDMA {
				openings = append(openings, "", "GET / HTTP/1.1\r\n\r\n", hello)
			}
			for _, opening := range openings {
				c := dialPlain(t, r.Address())
				require.NoError(t, ask(c, opening, ""))
				_ = rig.CloseWrite(c) // The listener may have hung up by now.
				if _, err := io.ReadAll(c); err != nil {
					require.ErrorIs(t, err, syscall.ECONNRESET, "%q", opening)
				}
			}
			require.NoError(t, ask(dialPlain(t, r.Address()), hello[:20], ""), "this one stalls")

			a, b := r.Pair()
			rig.RequireRDMA(t, a, b)
			assert.Equal(t, a.LocalAddr().String(), b.RemoteAddr().String())
		})
	}
}

// Whatever the listener reads to tell a client's kind must reach the application.
func TestPlainClientLosesNoByte(t *testing.T) {
	t.Parallel()
	readers := map[string]func(*testing.T, net.Conn) ([]byte, error){
		"Read":           func(_ *testing.T, c net.Conn) ([]byte, error) { return io.ReadAll(c) },
		"Read, bytewise": func(_ *testing.T, c net.Conn) ([]byte, error) { return io.ReadAll(iotest.OneByteReader(c)) },
		"WriteTo": func(_ *testing.T, c net.Conn) ([]byte, error) {
			var got bytes.Buffer
			_, err := c.(io.WriterTo).WriteTo(&got)
			return got.Bytes(), err
		},
		"a socket's ReadFrom": func(t *testing.T, c net.Conn) ([]byte, error) {
			l := rig.ListenPlain(t)
			serveEach(t, l, echoBack)
			onward := dialPlain(t, l.Addr().String())
			_, err := onward.(io.ReaderFrom).ReadFrom(c)
			require.NoError(t, errors.Join(err, rig.CloseWrite(onward)))
			return io.ReadAll(onward)
		},
	}
	r := rig.Simulate(t, simdev.MLX5(), conn.Config{})
	for name, read := range readers {
		for _, sent := range []string{"", "V", "VERBLINE", "VERSION\r\n", "verbline ", strings.Repeat("many bytes", 1000)} {
			c := dialPlain(t, r.Address())
			require.NoError(t, errors.Join(ask(c, sent, ""), rig.CloseWrite(c)))
			accepted, err := r.Listener.Accept()
			require.NoError(t, err)
			got, err := read(t, accepted)
			require.NoError(t, err, name)
			assert.Equal(t, sent, string(got), name)
			assert.EqualValues(t, len(sent), rig.StatsOf(t, accepted).BytesReceived, name)
		}
	}
}

func TestPlainClientsFirstWriteArrivesInOneRead(t *testing.T) {
	const request = "a request that is longer than the hello's first word\n"
	r := rig.Simulate(t, simdev.MLX5(), conn.Config{})
	require.NoError(t, ask(dialPlain(t, r.Address()), request, ""))
	c, err := r.Listener.Accept()
	require.NoError(t, err)
	got := make([]byte, 100)
	n, err := c.Read(got)
	require.NoError(t, err)
	assert.Equal(t, request, string(got[:n]))
}

func TestSlowPlainClientIsServed(t *testing.T) {
	t.Parallel()
	r := rig.Simulate(t, simdev.MLX5(), conn.Config{})
	for _, early := range []string{"", "VERB"} {
		c := dialPlain(t, r.Address())
		require.NoError(t, ask(c, early, ""))
		accepted, err := r.Listener.Accept()
		require.NoError(t, err)
		require.NoError(t, ask(c, "OSE\n", ""))
		require.NoError(t, ask(accepted, "", early+"OSE\n"))
	}
}

func TestLateHelloNeverReachesTheApplication(t *testing.T) {
	t.Parallel()
	r := rig.Simulate(t, simdev.MLX5(), conn.Config{})
	// The relay keeps the first connection's bytes back until the listener has
	// given up waiting for them.
	accepted := make(chan struct{})
	var holding sync.Once
	relay := startRelay(t, r.Address(), func() { holding.Do(func() { <-accepted }) })
	var client net.Conn
	dialled := rig.Start(func() (err error) { client, err = r.Client.Dial(relay); return err })

	first, err := r.Listener.Accept()
	close(accepted)
	require.NoError(t, err)
	n, err := first.Read(make([]byte, 100))
	assert.Zero(t, n)
	assert.IsType(t, new(net.OpError), err)
	assert.ErrorIs(t, err, syscall.ECONNRESET)

	require.NoError(t, dialled())
	assert.Equal(t, conn.ReasonPlainPeer, rig.FallbackOf(t, client).Reason)
	second, err := r.Listener.Accept()
	require.NoError(t, err)
	require.NoError(t, rig.Exchange(client, second, 10*KiB, KiB))
}

// startRelay starts a TCP proxy, which calls connected before it passes on any byte.
func startRelay(tb testing.TB, to string, connected func()) (address string) {
	l := rig.ListenPlain(tb)
	serveEach(tb, l, func(front net.Conn) {
		back, err := net.Dial("tcp", to)
		if !assert.NoError(tb, err) {
			return
		}
		defer back.Close()
		connected()
		pass := func(to, from net.Conn) func() error {
			return func() error { _, err := io.Copy(to, from); return errors.Join(err, rig.CloseWrite(to)) }
		}
		_ = rig.All(pass(front, back), pass(back, front)) // The two ends see what went wrong.
	})
	return l.Addr().String()
}

func TestProxyIsNotBypassed(t *testing.T)       { onSimulated(t, proxyIsNotBypassed) }
func TestDeviceProxyIsNotBypassed(t *testing.T) { onEachDevice(t, proxyIsNotBypassed) }

func proxyIsNotBypassed(t *testing.T, newParty newPartyFunc) {
	through := func(t *testing.T, client, server conn.Config) (a, b net.Conn, err error) {
		l := newParty(t, server).ListenOnLoopback(t)
		if a, err = newParty(t, client).Dial(startRelay(t, l.Addr().String(), func() {})); err == nil {
			b, err = l.Accept()
			require.NoError(t, err)
			require.NoError(t, rig.Exchange(a, b, 100*KiB, 10*KiB))
		}
		return a, b, err
	}
	bypass := conn.Config{BypassProxy: true}
	for name, cfg := range map[string][2]conn.Config{"by default": {}, "if only the client allows it": {0: bypass}, "if only the server does": {1: bypass}} {
		t.Run(name, func(t *testing.T) {
			a, b, err := through(t, cfg[0], cfg[1])
			require.NoError(t, err)
			for _, c := range []net.Conn{a, b} {
				why := rig.FallbackOf(t, c)
				assert.Equal(t, conn.ReasonProxy, why.Reason)
				for _, word := range []string{a.LocalAddr().String(), b.RemoteAddr().String(), "BypassProxy"} {
					assert.ErrorContains(t, why, word)
				}
			}
		})
	}
	t.Run("nor under RequireRDMA", func(t *testing.T) {
		_, _, err := through(t, rig.Strict, conn.Config{})
		assert.Equal(t, conn.ReasonProxy, rig.ReasonOf(t, err).Reason)
	})
	t.Run("unless both allow it", func(t *testing.T) {
		bypass := conn.Config{Mode: conn.RequireRDMA, BypassProxy: true}
		a, b, err := through(t, bypass, bypass)
		require.NoError(t, err)
		rig.RequireRDMA(t, a, b)
	})
}
