package rdma

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/internal/verbs"
)

func TestHintsOfAQueuePairFitItsProtocol(t *testing.T) {
	eachProfile(t, func(r *rig) {
		client, _ := r.connect()
		port := client.Port()
		roce := strings.HasPrefix(port.Protocol, "RoCE")
		lost := client.Explain(Completion{Status: verbs.RetryExceeded}).Error()
		assert.Equal(r, roce, strings.Contains(lost, "UDP 4791"), lost)
		assert.Equal(r, roce || port.IWARP, strings.Contains(lost, "firewall"), lost)

		refused := client.Explain(Completion{Status: verbs.RemoteInvalidRequest}).Error()
		assert.Equal(r, !port.IWARP, strings.Contains(refused, "MTU"), refused)

		r.clientSim.Fail("Modify INIT", nil, 1)
		_, err := r.client.Resolve(r.ctx, r.serverAddr(), r.opts)
		assert.ErrorContains(r, err, "move the queue pair to INIT")
		assert.Equal(r, roce, strings.Contains(err.Error(), "VLAN"), "%v", err)
	})
}
