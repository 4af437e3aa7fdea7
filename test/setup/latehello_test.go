package setup

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

func TestSilentClientWaitsForHelloWait(t *testing.T) {
	device := rig.Devices(simdev.MLX5())
	for name, c := range map[string]struct {
		devices []simdev.Profile
		cfg     conn.Config
		want    time.Duration
	}{
		"by default":           {device, conn.Config{}, 250 * time.Millisecond},
		"shorter":              {device, conn.Config{HelloWait: 20 * time.Millisecond}, 20 * time.Millisecond},
		"longer":               {device, conn.Config{HelloWait: time.Minute}, time.Minute},
		"RequireRDMA":          {device, conn.Config{Mode: conn.RequireRDMA, HelloWait: time.Second}, time.Second},
		"no device":            {nil, conn.Config{}, 2 * time.Millisecond},
		"TCPOnly":              {device, conn.Config{Mode: conn.TCPOnly}, 2 * time.Millisecond},
		"TCPOnly, and set too": {device, conn.Config{Mode: conn.TCPOnly, HelloWait: time.Minute}, 2 * time.Millisecond},
	} {
		synctest.Test(t, func(t *testing.T) {
			sockets := testbed.NewSocketListener()
			l, err := rig.NewParty(t, rig.NewFabric(t).NewHost(c.devices...), c.cfg).Upgrade(sockets)
			require.NoError(t, err)
			serveEach(t, l, func(c net.Conn) { _, _ = io.WriteString(c, "220") })
			began := time.Now()
			client, _ := sockets.Dial(0)
			got, err := io.ReadAll(client)
			require.NoError(t, err)
			assert.Equal(t, c.want, time.Since(began), name)
			assert.Equal(t, c.cfg.Mode != conn.RequireRDMA, string(got) == "220", name)
		})
	}
}

// acceptSilent returns a client that has said nothing, and the server's end of it.
func acceptSilent(t *testing.T, l net.Listener) (client, server net.Conn) {
	client = dialPlain(t, l.Addr().String())
	server, err := l.Accept()
	require.NoError(t, err)
	require.NoError(t, server.SetDeadline(time.Now().Add(testbed.Patience)))
	return client, server
}

func TestListenerWithoutRDMAAnswersALateHelloInPlace(t *testing.T) {
	t.Parallel()
	for reason, cfg := range map[conn.Reason]conn.Config{conn.ReasonDisabled: {Mode: conn.TCPOnly}, conn.ReasonNoDevice: {}} {
		for name, meanwhile := range map[string]func(server net.Conn, l net.Listener){
			"the server does nothing": func(net.Conn, net.Listener) {},
			"the listener closes":     func(_ net.Conn, l net.Listener) { require.NoError(t, l.Close()) },
			"a read times out": func(server net.Conn, _ net.Listener) {
				require.NoError(t, server.SetReadDeadline(time.Now().Add(time.Millisecond)))
				_, err := server.Read(make([]byte, 1))
				require.ErrorIs(t, err, os.ErrDeadlineExceeded)
				require.NoError(t, server.SetReadDeadline(time.Time{}))
			},
		} {
			r := rig.SimulateHosts(t, rig.Devices(simdev.MLX5()), nil, conn.Config{}, cfg)
			l := r.ListenAfresh()
			socket, server := acceptSilent(t, l)
			meanwhile(server, l)
			client, err := (&rig.Process{Transport: r.Client.Transport}).DialOver(t.Context(), socket)
			require.NoError(t, err, name)
			for _, c := range []net.Conn{client, server} {
				assert.Equal(t, reason, rig.FallbackOf(t, c).Reason, name)
			}
			require.NoError(t, rig.Exchange(client, server, 10*KiB, KiB), name)
			assert.Equal(t, map[conn.Reason]int64{reason: 1}, r.Server.Stats().Fallbacks, name)
		}
	}
}

func TestLateHelloThatCannotBeServedEndsItsConnection(t *testing.T) {
	t.Parallel()
	r := rig.SimulateHosts(t, rig.Devices(simdev.MLX5()), nil, rig.Strict, conn.Config{Mode: conn.TCPOnly})
	l := r.ListenAfresh()
	socket, server := acceptSilent(t, l)
	_, err := (&rig.Process{Transport: r.Client.Transport}).DialOver(t.Context(), socket)
	assert.Equal(t, conn.ReasonDisabled, rig.ReasonOf(t, err).Reason)
	_, err = server.Read(make([]byte, 1))
	assert.ErrorIs(t, err, syscall.ECONNRESET)
	assert.Equal(t, map[conn.Reason]int64{conn.ReasonDisabled: 1}, r.Server.Stats().Refusals)
	assert.Empty(t, r.Server.Stats().Fallbacks)

	socket, server = acceptSilent(t, l)
	require.NoError(t, ask(server, "220", ""))
	require.NoError(t, ask(socket, helloOn(t, socket), "220"))
	_, err = server.Read(make([]byte, 1))
	assert.ErrorIs(t, err, syscall.ECONNRESET, "the server had spoken")
}

func TestSilentClientIsCountedOnce(t *testing.T) {
	for name, act := range map[string]func(p *rig.Party, client, server net.Conn) error{
		"first bytes": func(_ *rig.Party, client, server net.Conn) error { return rig.Exchange(client, server, 10, 10) },
		"first write": func(_ *rig.Party, _, server net.Conn) error { return ask(server, "220", "") },
		"Close":       func(_ *rig.Party, _, server net.Conn) error { return server.Close() },
		"InfoOf":      func(_ *rig.Party, _, server net.Conn) error { conn.InfoOf(server); return nil },
		"Stats":       func(p *rig.Party, _, _ net.Conn) error { assert.Len(t, p.Stats().Fallbacks, 1); return nil },
	} {
		p := rig.NewParty(t, nil, conn.Config{Mode: conn.TCPOnly})
		client, server := acceptSilent(t, p.ListenOnLoopback(t))
		require.NoError(t, act(p, client, server), name)
		assert.Contains(t, strings.Join(p.Log.Lines(), ""), "plain_peer", name)
		assert.Equal(t, map[conn.Reason]int64{conn.ReasonPlainPeer: 1}, p.Stats().Fallbacks, name)
	}
}

func helloOn(t *testing.T, socket net.Conn) string {
	line, err := (&wire.Line{Hello: &wire.Hello{
		Terms: wire.Terms{Version: wire.Version, Window: MiB}, Kind: wire.KindStream, From: handshake.AddrPort(socket.LocalAddr()),
	}}).Encode(wire.DiallerWord)
	require.NoError(t, err)
	return string(line)
}

// A wayOfReading reads c to its end.
type wayOfReading func(t *testing.T, c net.Conn) ([]byte, error)

func intoFile(copyAll func(*os.File, net.Conn) (int64, error)) wayOfReading {
	return func(t *testing.T, c net.Conn) ([]byte, error) {
		file, err := os.Create(filepath.Join(t.TempDir(), "file"))
		require.NoError(t, err)
		defer file.Close()
		_, copyErr := copyAll(file, c)
		got, err := os.ReadFile(file.Name())
		require.NoError(t, err)
		return got, copyErr
	}
}

func intoConn(pair func(*testing.T) (_, _ net.Conn)) wayOfReading {
	return func(t *testing.T, c net.Conn) ([]byte, error) {
		in, out := pair(t)
		_, copyErr := io.Copy(in, io.LimitReader(c, MiB))
		require.NoError(t, rig.CloseWrite(in))
		got, err := io.ReadAll(out)
		require.NoError(t, err)
		return got, copyErr
	}
}

var waysOfReading = map[string]wayOfReading{
	"Read": func(_ *testing.T, c net.Conn) ([]byte, error) { return io.ReadAll(c) },
	"WriteTo": func(_ *testing.T, c net.Conn) ([]byte, error) {
		var got bytes.Buffer
		_, err := c.(io.WriterTo).WriteTo(&got)
		return got.Bytes(), err
	},
	"copy to a file":         intoFile(func(f *os.File, c net.Conn) (int64, error) { return io.Copy(f, c) }),
	"limited copy to a file": intoFile(func(f *os.File, c net.Conn) (int64, error) { return io.Copy(f, io.LimitReader(c, MiB)) }),
	"a file's ReadFrom":      intoFile(func(f *os.File, c net.Conn) (int64, error) { return f.ReadFrom(c) }),
	"copy to a socket":       intoConn(func(t *testing.T) (_, _ net.Conn) { return acceptSilent(t, rig.ListenPlain(t)) }),
	"copy to a fallback":     intoConn(func(t *testing.T) (_, _ net.Conn) { return rig.RawTCP(t, conn.Config{}).Pair() }),
	"SyscallConn": func(t *testing.T, c net.Conn) (got []byte, err error) {
		raw, err := c.(syscall.Conn).SyscallConn()
		require.NoError(t, err)
		for n, p := 1, make([]byte, KiB); n > 0 && err == nil; {
			n = 0
			err = raw.Read(func(fd uintptr) bool {
				read, err := syscall.Read(int(fd), p)
				n = max(read, 0)
				return !errors.Is(err, syscall.EAGAIN)
			})
			got = append(got, p[:n]...)
		}
		return got, err
	},
	"File": func(_ *testing.T, c net.Conn) ([]byte, error) {
		file, err := c.(interface{ File() (*os.File, error) }).File()
		if err != nil {
			return nil, err
		}
		defer file.Close()
		return io.ReadAll(file)
	},
}

// sendInPieces sends the start of text now, and the rest while the caller reads.
func sendInPieces(t *testing.T, c net.Conn, text string, cuts ...int) (wait func() error) {
	require.NoError(t, ask(c, text[:cuts[0]], ""))
	return rig.Start(func() error {
		cuts = append(cuts, len(text))
		for i := 1; i < len(cuts); i++ {
			time.Sleep(5 * time.Millisecond)
			_, _ = io.WriteString(c, text[cuts[i-1]:cuts[i]]) // The reader may have hung up.
		}
		return rig.CloseWrite(c)
	})
}

func TestNoWayOfReadingShowsTheHandshake(t *testing.T) {
	t.Parallel()
	const payload = "the application's bytes"
	listen := func(t *testing.T, cfg conn.Config) (peer, c net.Conn) {
		return acceptSilent(t, rig.Simulate(t, simdev.MLX5(), cfg).ListenAfresh())
	}
	hasty, tcpOnly := conn.Config{HelloWait: time.Millisecond}, conn.Config{Mode: conn.TCPOnly}
	for name, read := range waysOfReading {
		t.Run(name, func(t *testing.T) {
			check := func(peer, c net.Conn, sent, want string, wantErr error, cuts []int) {
				sending := sendInPieces(t, peer, sent, cuts...)
				got, err := read(t, c)
				assert.Equal(t, want, string(got))
				assert.ErrorIs(t, err, wantErr, "%q", sent)
				_ = sending() // The reader may have hung up.
			}
			for _, cuts := range [][]int{{20}, {6, 8, 12}} {
				peer, c := listen(t, hasty)
				check(peer, c, helloOn(t, peer), "", syscall.ECONNRESET, cuts)
				peer, c = listen(t, tcpOnly)
				check(peer, c, helloOn(t, peer)+payload, payload, nil, cuts)

				l := rig.ListenPlain(t)
				c, err := rig.NewParty(t, nil, tcpOnly).Dial(l.Addr().String())
				require.NoError(t, err)
				peer, err = l.Accept()
				require.NoError(t, err)
				check(peer, c, wire.NotAStream, "", conn.ErrMismatch, cuts)
				require.NoError(t, peer.Close())
			}
			for _, sent := range []string{"VERBLINE", "VERBOSE " + payload} {
				for _, cfg := range []conn.Config{hasty, tcpOnly} {
					peer, c := listen(t, cfg)
					check(peer, c, sent, sent, nil, []int{4})
				}
				peer, c := acceptSilent(t, rig.ListenPlain(t))
				check(peer, c, sent, sent, nil, []int{4})
				require.NoError(t, c.Close())
			}
		})
	}
}

// These bytes could begin a hello, but their sender now waits for an answer.
func TestPartOfTheWordIsDeliveredInTheEnd(t *testing.T) {
	t.Parallel()
	client, server := acceptSilent(t, rig.NewParty(t, nil, conn.Config{Mode: conn.TCPOnly}).ListenOnLoopback(t))
	require.NoError(t, ask(client, "V", ""))
	require.NoError(t, ask(server, "", "V"))
}

func TestHelloThatStraddlesTheWaitIsNotShown(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		client, _ := b.Sockets.Dial(0)
		hello := helloOn(b.T, client)
		require.NoError(b, ask(client, hello[:4], ""))
		server, err := b.Listener.Accept()
		require.NoError(b, err)
		time.AfterFunc(500*time.Millisecond, func() { _, _ = io.Copy(client, strings.NewReader(hello[4:])) })
		require.NoError(b, server.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
		_, err = server.Read(make([]byte, KiB))
		require.ErrorIs(b, err, os.ErrDeadlineExceeded)
		require.NoError(b, server.SetReadDeadline(time.Time{}))
		_, err = server.Read(make([]byte, KiB))
		require.ErrorIs(b, err, syscall.ECONNRESET)
	})
}

func TestSilentClientsConnectionActsAsASocket(t *testing.T) {
	for name, l := range map[string]net.Listener{
		"net":      rig.ListenPlain(t),
		"verbline": rig.NewParty(t, nil, conn.Config{Mode: conn.TCPOnly}).ListenOnLoopback(t),
	} {
		client, server := acceptSilent(t, l)
		n, err := server.Read(nil)
		assert.Zero(t, n, name)
		assert.NoError(t, err, name)
		raw, err := server.(syscall.Conn).SyscallConn()
		require.NoError(t, err)
		assert.NoError(t, raw.Read(func(fd uintptr) bool {
			_, err := syscall.Read(int(fd), make([]byte, 1))
			assert.ErrorIs(t, err, syscall.EAGAIN, name)
			return true
		}), "a pool's test of an idle connection must not wait")

		require.NoError(t, errors.Join(client.(*net.TCPConn).SetLinger(0), client.Close()))
		_, err = server.Read(make([]byte, 1))
		assert.ErrorIs(t, err, syscall.ECONNRESET, name)
		require.NoError(t, server.Close())

		client, server = acceptSilent(t, l)
		require.NoError(t, rig.Exchange(client, server, 10, 10))
		known, err := server.(syscall.Conn).SyscallConn()
		require.NoError(t, err)
		own, err := client.(syscall.Conn).SyscallConn()
		require.NoError(t, err)
		assert.IsType(t, own, known, "package os splices only from this type")
		require.NoError(t, server.Close())
	}
}
