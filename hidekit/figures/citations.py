"""BibTeX for the papers that the built-in methods come from."""

from typing import Any, NamedTuple

from hidekit.runs.records import as_records

_NEURIPS = "Advances in Neural Information Processing Systems"
_CVPR = "IEEE/CVF Conference on Computer Vision and Pattern Recognition"
_ICCV = "IEEE/CVF International Conference on Computer Vision"
_ECCV = "European Conference on Computer Vision"


class Paper(NamedTuple):
    key: str
    methods: tuple[str, ...]
    title: str
    authors: str
    venue: str
    year: int
    arxiv: str

    def entry(self) -> str:
        fields = {
            "title": f"{{{self.title}}}",  # The braces keep its capitals.
            "author": self.authors.replace("; ", " and "),
            "booktitle": self.venue,
            "year": self.year,
            "note": f"arXiv:{self.arxiv}",
        }
        lines = [f"  {name} = {{{value}}},\n" for name, value in fields.items()]
        return f"@inproceedings{{{self.key},\n{''.join(lines)}}}\n"


PAPERS = (
    Paper(
        "wang2023hide",
        ("hide", "hide+", "naive", "sprompt++"),
        "Hierarchical Decomposition of Prompt-Based Continual Learning: "
        "Rethinking Obscured Sub-optimality",
        "Wang, Liyuan; Xie, Jingyi; Zhang, Xingxing; Huang, Mingyi; Su, Hang; Zhu, Jun",
        _NEURIPS,
        2023,
        "2310.07234",
    ),
    Paper(
        "wang2022l2p",
        ("l2p",),
        "Learning to Prompt for Continual Learning",
        "Wang, Zifeng; Zhang, Zizhao; Lee, Chen-Yu; Zhang, Han; Sun, Ruoxi; Ren, Xiaoqi; "
        "Su, Guolong; Perot, Vincent; Dy, Jennifer; Pfister, Tomas",
        _CVPR,
        2022,
        "2112.08654",
    ),
    Paper(
        "wang2022dualprompt",
        ("dualprompt",),
        "DualPrompt: Complementary Prompting for Rehearsal-free Continual Learning",
        "Wang, Zifeng; Zhang, Zizhao; Ebrahimi, Sayna; Sun, Ruoxi; Zhang, Han; Lee, Chen-Yu; "
        "Ren, Xiaoqi; Su, Guolong; Perot, Vincent; Dy, Jennifer; Pfister, Tomas",
        _ECCV,
        2022,
        "2204.04799",
    ),
    Paper(
        "wang2022sprompts",
        ("sprompt", "sprompt++"),
        "S-Prompts Learning with Pre-trained Transformers: "
        "An Occam's Razor for Domain Incremental Learning",
        "Wang, Yabin; Huang, Zhiwu; Hong, Xiaopeng",
        _NEURIPS,
        2022,
        "2207.12819",
    ),
    Paper(
        "smith2023coda",
        ("coda",),
        "CODA-Prompt: COntinual Decomposed Attention-based Prompting for "
        "Rehearsal-Free Continual Learning",
        "Smith, James Seale; Karlinsky, Leonid; Gutta, Vyshnavi; Cascante-Bonilla, Paola; "
        "Kim, Donghyun; Arbelle, Assaf; Panda, Rameswar; Feris, Rogerio; Kira, Zsolt",
        _CVPR,
        2023,
        "2211.13218",
    ),
    Paper(
        "tang2023apg",
        ("apg",),
        "When Prompt-based Incremental Learning Does Not Meet Strong Pretraining",
        "Tang, Yu-Ming; Peng, Yi-Xing; Zheng, Wei-Shi",
        _ICCV,
        2023,
        "2308.10445",
    ),
    Paper(
        "mcdonnell2023ranpac",
        ("ranpac", "ranpac-frozen"),
        "RanPAC: Random Projections and Pre-trained Models for Continual Learning",
        "McDonnell, Mark D.; Gong, Dong; Parvaneh, Amin; Abbasnejad, Ehsan; van den Hengel, Anton",
        _NEURIPS,
        2023,
        "2307.02251",
    ),
    Paper(
        "liang2024inflora",
        ("inflora",),
        "InfLoRA: Interference-Free Low-Rank Adaptation for Continual Learning",
        "Liang, Yan-Shuo; Li, Wu-Jun",
        _CVPR,
        2024,
        "2404.00228",
    ),
    Paper(
        "zhou2024ease",
        ("ease",),
        "Expandable Subspace Ensemble for Pre-Trained Model-Based Class-Incremental Learning",
        "Zhou, Da-Wei; Sun, Hai-Long; Ye, Han-Jia; Zhan, De-Chuan",
        _CVPR,
        2024,
        "2403.12030",
    ),
    Paper(
        "zhang2023slca",
        ("slca",),
        "SLCA: Slow Learner with Classifier Alignment for Continual Learning "
        "on a Pre-trained Model",
        "Zhang, Gengwei; Wang, Liyuan; Kang, Guoliang; Chen, Ling; Wei, Yunchao",
        _ICCV,
        2023,
        "2303.05118",
    ),
)


def bibtex(source: Any) -> str:
    """An entry for the paper of each built-in method in a table, a figure or some runs."""
    records = as_records(getattr(source, "records", source))
    methods = {record["config"]["method"].removesuffix("@edited") for record in records}
    return "\n".join(paper.entry() for paper in PAPERS if methods.intersection(paper.methods))
