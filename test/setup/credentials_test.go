//go:build linux

package setup

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

const nobody = 65534

// A puppet is a process with a Transport, which does what each line of its input says,
// and answers with one line.
type puppet struct {
	transport *conn.Transport
	conns     []net.Conn
}

var puppetRole = testbed.NewRole("puppet", func(args []string) error {
	transport, err := conn.NewTransport(conn.Config{Mode: conn.RequireRDMA, Device: args[0]})
	if err != nil {
		return err
	}
	defer transport.Close()
	p := &puppet{transport: transport}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		verb, operand, _ := strings.Cut(lines.Text(), " ")
		answer, err := p.obey(verb, operand)
		if err != nil {
			answer = err.Error()
		}
		fmt.Println(answer)
	}
	return nil
})

func (p *puppet) obey(verb, operand string) (string, error) {
	switch verb {
	case "listen":
		l, err := p.transport.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return "", err
		}
		go echoAll(l)
		return l.Addr().String(), nil
	case "dial":
		ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
		defer cancel()
		c, err := p.transport.DialContext(ctx, "tcp", operand)
		if err == nil {
			p.conns = append(p.conns, c)
		}
		return "ok", err
	case "talk":
		return "ok", rig.InParallel(len(p.conns), 4, func(i int) error { return hearEcho(p.conns[i]) })
	case "close":
		for _, c := range p.conns {
			_ = c.Close() // The peer may have gone.
		}
		p.conns = nil
		return "ok", nil
	case "endpoints":
		l := rdma.System().Listen(0, rdma.Options{}, (*rdma.Request).Reject)
		defer l.Close()
		endpoints, err := l.Endpoints()
		return fmt.Sprint(endpoints), err
	case "setgroups":
		return "ok", syscall.Setgroups([]int{nobody})
	case "drop":
		return "ok", errors.Join(syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody))
	}
	return "", errors.ErrUnsupported
}

func echoAll(l net.Listener) {
	for c, err := l.Accept(); err == nil; c, err = l.Accept() {
		go func() {
			defer c.Close()
			_, _ = io.Copy(c, c) // The other end checks what comes back.
		}()
	}
}

func hearEcho(c net.Conn) error {
	const size = 300 * KiB
	return rig.All(
		func() error { return testbed.Send(c, 1, size, size/2) },
		func() error { return testbed.Expect(c, 1, size) },
	)
}

func command(child *testbed.Child, line string) string {
	child.Say(line)
	return child.Line()
}

func tell(t *testing.T, child *testbed.Child, lines ...string) {
	t.Helper()
	for _, line := range lines {
		require.Equal(t, "ok", command(child, line), line)
	}
}

func requireEveryThreadIsNobody(t *testing.T, child *testbed.Child) {
	t.Helper()
	files, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", child.Pid))
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, file := range files {
		if status, err := os.ReadFile(file); err == nil { // A thread may have ended.
			require.Contains(t, string(status), "Uid:\t65534\t65534\t65534\t65534")
			require.Contains(t, string(status), "CapPrm:\t0000000000000000")
		}
	}
}

// Both ends require RDMA, so whatever works has had it.
func TestGuestRDMAOutlivesAChangeOfUser(t *testing.T) {
	testbed.Guest(t)
	testbed.EachDevice(t, func(t *testing.T, device string) {
		t.Run("before the first use", func(t *testing.T) {
			server, client := puppetRole.Start(t, device), puppetRole.Start(t, device)
			tell(t, server, "drop")
			tell(t, client, "drop", "dial "+command(server, "listen"), "talk")
			requireEveryThreadIsNobody(t, server)
		})
		t.Run("with connections open", func(t *testing.T) {
			server, client := puppetRole.Start(t, device), puppetRole.Start(t, device)
			dial := "dial " + command(server, "listen")
			tell(t, client, dial, "talk")
			for _, change := range []string{"setgroups", "drop"} {
				tell(t, server, change)
				tell(t, client, dial, "talk", change, "talk", dial, "talk")
			}
			for _, child := range []*testbed.Child{client, server} {
				requireEveryThreadIsNobody(t, child)
				require.NoError(t, child.Wait())
			}
		})
	})
}

func TestGuestConnectionsOutliveTheRightToOpenRDMACM(t *testing.T) {
	testbed.Guest(t)
	server, client := puppetRole.Start(t, "rxe0"), puppetRole.Start(t, "rxe0")
	dial := "dial " + command(server, "listen")
	tell(t, client, dial)
	testbed.Shell(t, "chmod 600 /dev/infiniband/rdma_cm")
	defer testbed.Shell(t, "chmod 666 /dev/infiniband/rdma_cm")
	tell(t, server, "drop")
	assert.Contains(t, command(client, dial), "has changed its user")
	tell(t, client, "talk")

	testbed.Shell(t, "chmod 666 /dev/infiniband/rdma_cm")
	tell(t, client, dial, "talk")
}
