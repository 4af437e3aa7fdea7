package failover

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

// formerClient takes a device and an address. It has one connection, prints a line
// once that is closed, and runs on until its input ends.
var formerClient = testbed.NewRole("former client", func(args []string) error {
	t, err := conn.NewTransport(conn.Config{Mode: conn.RequireRDMA, Device: args[0]})
	if err != nil {
		return err
	}
	c, err := t.DialContext(context.Background(), "tcp", args[1])
	if err == nil {
		err = c.Close()
	}
	fmt.Println(err)
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
})

// The kernel tells of a removal only on rdma_cm ids, and waits for every process
// that has the device open.
func TestGuestDeviceCanBeDeletedAfterItsLastConnection(t *testing.T) {
	testbed.Guest(t)
	testbed.EachDevice(t, func(t *testing.T, device string) {
		link, _ := testbed.LinkOf(device)
		server := rig.NewParty(t, nil, conn.Config{Device: device})
		client := formerClient.Start(t, device, server.ListenOnLoopback(t).Addr().String())
		require.Equal(t, "<nil>", client.Line())
		time.Sleep(4 * time.Second) // It lets go of what it can in that time.

		began := time.Now()
		deleted := rig.Start(exec.Command("sh", "-ec", link.Remove().Cause).Run)
		rescue := time.AfterFunc(8*time.Second, func() { _ = client.Kill() })
		require.NoError(t, deleted())
		t.Logf("the command took %v", time.Since(began).Round(time.Millisecond))
		assert.True(t, rescue.Stop(), "it returned only when the client was killed")
		testbed.Shell(t, link.Remove().Mend)
	})
}
