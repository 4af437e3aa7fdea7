package setup

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

// plainServerMemory is how long a dialler may take a server for one without verbline.
const plainServerMemory = 30 * time.Second

// These tests wait that long. They leave the waiting to child processes, which
// start before the package's other tests and are heard after them.
func TestReplacedServerGetsRDMA(t *testing.T)       { replacedServerGetsRDMA(t, "") }
func TestDeviceReplacedServerGetsRDMA(t *testing.T) { replacedServerGetsRDMA(t, testbed.Devices(t)...) }

func replacedServerGetsRDMA(t *testing.T, devices ...string) {
	children := map[string]*testbed.Child{}
	for _, device := range devices {
		children[device] = replacer.Start(t, device)
	}
	t.Parallel()
	for device, child := range children {
		lastOnTCP, err := time.ParseDuration(child.Line())
		require.NoError(t, err)
		assert.Positive(t, lastOnTCP, "%s: the plain server was not remembered", device)
		assert.Less(t, lastOnTCP, plainServerMemory, device)
		assert.NoError(t, child.Wait())
	}
}

// The replacer dials a plain server, gives it verbline, and dials on until it is
// on RDMA. It prints when the last dial that stayed on TCP began. Its argument is
// a device, or empty for a simulated one.
var replacer = testbed.NewRole("replacer", func(args []string) error {
	fabric := simdev.NewFabric()
	newTransport := func() (*conn.Transport, error) {
		if args[0] == "" {
			return rig.NewTransportOn(rdma.NewHost(fabric.NewHost(simdev.MLX5())), conn.Config{})
		}
		return conn.NewTransport(conn.Config{Device: args[0]})
	}
	client, clientErr := newTransport()
	server, serverErr := newTransport()
	plain, err := net.Listen("tcp", "127.0.0.1:0")
	if err := errors.Join(clientErr, serverErr, err); err != nil {
		return err
	}
	dial := func() (conn.Info, error) {
		c, err := client.DialContext(context.Background(), "tcp", plain.Addr().String())
		if err != nil {
			return conn.Info{}, err
		}
		info, _ := conn.InfoOf(c)
		return info, c.Close()
	}

	// The plain server is the kernel's queue, where the hello meets silence.
	if _, err := dial(); err != nil {
		return err
	}
	replaced := time.Now()
	// Keeping the socket leaves no moment in which another test could take the port.
	l, err := server.Upgrade(plain)
	if err != nil {
		return err
	}
	defer l.Close()
	var lastOnTCP time.Duration
	for lastOnTCP < plainServerMemory {
		time.Sleep(500 * time.Millisecond)
		began := time.Since(replaced)
		info, err := dial()
		if err != nil {
			return err
		}
		if info.RDMA {
			break
		}
		lastOnTCP = began
	}
	fmt.Println(lastOnTCP)
	return errors.Join(client.Close(), server.Close())
})
