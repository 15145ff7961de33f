use crate::slurm::{Set, Slurm};
use crate::support::Node;
use crate::{Ran, ran, sjoule, sjoule_unprivileged};

#[test]
fn without_slurmd_a_mark_warns_and_succeeds() {
    let node = Node::new();
    for name in ["epoch -1", "--lr=0.1", "train --lr=0.1", "lr -1e-3 -x"] {
        ran(&node, &format!("mark {name}")).ended(0, "warning: no phase was started: no slurmd");
    }
    ran(&node, "mark load --node n9").ended(0, "no slurmd called n9");
    ran(&node, "mark").ended(0, "give it a name");
}

#[test]
fn outside_a_job_a_mark_warns_and_succeeds_whatever_its_environment_says() {
    let slurm = Slurm::new(&[]);
    slurm.node.add_bmc(400);
    let slurmd = slurm.slurmd_at(400);
    let mut step = slurm.slurmstepd(&slurmd);
    step.set(Set::StepPtr);
    Ran::of(sjoule_unprivileged(&slurm.node, "mark load").env("SLURM_JOB_ID", "17"))
        .ended(0, "no phase was started");
    Ran::of(sjoule(&slurm.node, "mark").arg("")).ended(0, "no phase was started");
}
